"""Rows with labels, and what a served reranker scores."""

import contextlib
import io
import re

import peft
import pytest
import torch
from sklearn.metrics import ndcg_score

from launcher.checks.plan import check
from launcher.errors import InputError
from launcher.inference.search import Teacher
from launcher.inference.trained import Trained
from launcher.merging.stage import merge_run
from launcher.runs.records import StageRecord
from tests.tasks import cases, peers
from tests.training import runs

pytestmark = pytest.mark.ranks


def labelled(rows):
    return [
        {"query": row["query"], "passage": text, "label": int(side == "pos")}
        for row in rows
        for side in ("pos", "neg")
        for text in row[side]
    ]


def cross_entropy(model, folder, rows):
    pairs = [{"query": row["query"], "pos": [row["passage"]], "neg": []} for row in rows]
    scores = torch.cat([peers.scores(model, folder, pair, None) for pair in pairs])
    labels = torch.tensor([float(row["label"]) for row in rows])
    return torch.nn.functional.binary_cross_entropy_with_logits(scores, labels), scores


@pytest.mark.parametrize(
    ("engine", "ranks"),
    [("ddp", 1), *(pytest.param(one, 2, marks=pytest.mark.slow) for one in ("fsdp", "zero3"))],
)
def test_labels_are_learnt_by_binary_cross_entropy(tmp_path, engine, ranks):
    rows, held_out = labelled(cases.queries(4)), labelled(cases.queries(3, seed=1))
    held_out.append({"query": "never clicked", "passage": "red fox", "label": 0})
    base = cases.base(tmp_path / "base", "bert")
    train = {"steps": 3, "batch_size": 12, "learning_rate": 5e-3, "checkpoint_steps": 1}
    run = cases.new_run(tmp_path, "classifier", base, rows=(rows, held_out), train=train)
    assert runs.train(run, engine, ranks)

    first = run.checkpoints / "step-1"
    model = peft.PeftModel.from_pretrained(peers.classifier(base), first, is_trainable=True).eval()
    loss, _ = cross_entropy(model, base, rows)
    loss.backward()
    norm = torch.stack([p.grad.norm() for p in model.parameters() if p.grad is not None]).norm()
    assert runs.column(run, "loss")[1] == pytest.approx(loss.item(), abs=1e-5)
    assert runs.column(run, "grad_norm")[1] == pytest.approx(norm.item(), rel=1e-4)

    merge_run(run)
    with torch.no_grad():
        loss, scores = cross_entropy(peers.classifier(run.merged), base, held_out)
    line = runs.metrics(run)[-1]
    assert line["eval_loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert line["eval_ndcg@10"] == pytest.approx(ndcg_score([[1, 0, 0]] * 3, scores[:9].view(3, 3)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"label": 1}, "all the labels that were tried are the same"),
        ({"label": 0.5}, r':1: "label" must be 0 or 1, but is 0.5'),
        ({"passage": ["a", "b"], "label": [1]}, "has 1 labels for 2 passages"),
    ],
)
def test_labels_that_teach_nothing_are_refused(tmp_path, changes, message):
    rows = [row | changes for row in labelled(cases.queries(3))]
    with pytest.raises(InputError, match=message):
        held_out = labelled(cases.queries(2, seed=1))
        check(cases.new_run(tmp_path, "classifier", rows=(rows, held_out)).config())


QUERY, PASSAGES = "red fox over a moon", ["rain", "seven tin node " * 20]


def by_the_card(folder):
    """Its code, and then its way to score."""
    code, names = re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.S), {}
    with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()):
        exec(code[1], names)
    if "score" in names:
        return names["score"](QUERY, PASSAGES)
    return names["model"].predict([(QUERY, text) for text in PASSAGES]).tolist()


@pytest.mark.parametrize(
    ("kind", "task", "loads"),
    [
        ("classifier", {}, True),
        ("classifier", {"passage_instruction": "p: ", "query_max_length": 9}, False),
        ("reranker", {"passage_max_length": 30}, False),
    ],
)
def test_what_is_served_scores_as_it_was_trained(tmp_path, kind, task, loads):
    from sentence_transformers import CrossEncoder

    task |= {"query_instruction": "Question: "}
    run = cases.new_run(
        tmp_path, kind, task=task, train={"learning_rate": 5e-3}, data={"max_length": 60}
    )
    assert runs.train(run)
    run.write("train", StageRecord(state="completed"))
    merge_run(run)
    ours = Teacher(Trained.of(run, run.config()), torch.device("cpu")).scores([(QUERY, PASSAGES)])
    for folder in (run.merged, run.adapter):
        assert by_the_card(folder) == pytest.approx(ours.tolist(), abs=1e-4)
        if loads:
            served = CrossEncoder(str(folder), device="cpu").predict([(QUERY, p) for p in PASSAGES])
            assert served == pytest.approx(ours.tolist(), abs=1e-4)
        else:
            with pytest.raises(ImportError, match="Use the code in its README"):
                CrossEncoder(str(folder), device="cpu")
