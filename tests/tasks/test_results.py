"""What a task's run leaves is what its users load, and scores as its evaluation said."""

import json
import math

import peft
import pytest
import torch
from sklearn.metrics import ndcg_score
from transformers import AutoModelForSequenceClassification

from launcher.merging.stage import merge_run
from launcher.tasks import ranking
from tests.matrix import slow_except
from tests.tasks import cases, peers
from tests.training import runs

pytestmark = pytest.mark.ranks

TRAIN = {"steps": 3, "learning_rate": 5e-3}
HELD_OUT = cases.queries(6, seed=1, positives=2)


def trained(folder, kind, base=None, **sections):
    rows = cases.queries(7), HELD_OUT
    run = cases.new_run(folder, kind, base, rows=rows, train=TRAIN, **sections)
    assert runs.train(run)
    return run, runs.metrics(run)[-1]


def assert_metrics(line, scores, relevant):
    assert line["eval_ndcg@10"] == pytest.approx(ndcg_score(relevant, scores, k=10))
    in_order = relevant.gather(1, scores.argsort(1, descending=True))
    assert line["eval_mrr"] == pytest.approx((1 / (in_order.argmax(1) + 1)).mean().item())
    return in_order


def assert_embeds_as_evaluated(model, line):
    pool = [text for row in HELD_OUT for text in row["pos"] + row["neg"]]
    queries = model.encode_query([row["query"] for row in HELD_OUT])
    scores = model.similarity(queries, model.encode_document(pool))
    relevant = torch.tensor([[float(text in row["pos"]) for text in pool] for row in HELD_OUT])
    in_order = assert_metrics(line, scores, relevant)
    for k in (1, 10):
        assert line[f"eval_recall@{k}"] == pytest.approx(in_order[:, :k].sum(1).mean().item() / 2)
    first = 4 * torch.arange(len(HELD_OUT))
    scores[torch.arange(len(HELD_OUT)), first + 1] = -math.inf
    loss = torch.nn.functional.cross_entropy(scores / 0.02, first)
    assert line["eval_loss"] == pytest.approx(loss.item(), abs=1e-4)


@pytest.mark.parametrize(
    ("architecture", "pooling"),
    slow_except(
        [("bert", "cls"), ("llama", None)],
        [("bert", "cls"), ("llama", None), ("roberta", "last"), ("mpnet", None), ("gpt2", "mean")],
    ),
)
def test_a_merged_bi_encoder_embeds_in_sentence_transformers_as_in_training(
    architecture, pooling, tmp_path
):
    from sentence_transformers import SentenceTransformer

    base = cases.base(tmp_path / "base", architecture)
    task = {"pooling": pooling, "query_instruction": "q: ", "passage_instruction": "p: "}
    run, line = trained(tmp_path, "embedding", base, task=task, data={"max_length": 30})
    merge_run(run)
    for folder in (run.merged, run.adapter):
        assert_embeds_as_evaluated(SentenceTransformer(str(folder), device="cpu"), line)
    assert abs(line["eval_loss"] - runs.column(run, "eval_loss")[0]) > 0.1

    # The next run takes pooling, prompts and length from this model, so it starts as that ended.
    second, _ = trained(tmp_path / "second", "embedding", run.merged)
    assert runs.metrics(second)[0] == pytest.approx(line | {"step": 0}, abs=1e-4)


def assert_reranks_as_evaluated(model, folder, line, question=None):
    with torch.no_grad():
        scores = torch.stack([peers.scores(model, folder, row, question) for row in HELD_OUT])
    assert_metrics(line, scores, torch.tensor([[1.0, 1.0, 0.0, 0.0]] * len(HELD_OUT)))
    loss = peers.group_loss(scores[:, [0, 2, 3]], HELD_OUT)
    assert line["eval_loss"] == pytest.approx(loss.item(), abs=1e-4)


@pytest.mark.parametrize(
    "architecture", slow_except([("bert",)], [("bert",), ("roberta",), ("distilbert",)])
)
def test_a_new_head_is_saved_with_the_adapter_and_merged(architecture, tmp_path):
    base = cases.base(tmp_path / "base", architecture)
    run, line = trained(tmp_path, "classifier", base)
    merge_run(run)
    torch.manual_seed(7)  # Whatever the adapter lacked would now be random in another way.
    adapted = peft.PeftModel.from_pretrained(peers.classifier(base), run.adapter)
    assert_reranks_as_evaluated(adapted.eval(), run.adapter, line)
    merged = AutoModelForSequenceClassification.from_pretrained(run.merged)
    assert_reranks_as_evaluated(merged, run.merged, line)


def test_a_language_model_is_saved_with_its_question(tmp_path):
    run, line = trained(tmp_path, "reranker")
    merge_run(run)
    question = json.loads((run.merged / "reranker_config.json").read_text())["question"]
    assert question == "Relevant?"
    assert_reranks_as_evaluated(peers.language_model(run.merged), run.merged, line, question)


def test_a_bi_encoder_trains_and_merges_new_tokens(tmp_path):
    from sentence_transformers import SentenceTransformer

    tokens, task = {"new_tokens": ["<q>"]}, {"query_instruction": "<q>"}
    run, line = trained(tmp_path, "embedding", model=tokens, task=task)
    merge_run(run)
    assert_embeds_as_evaluated(SentenceTransformer(str(run.merged), device="cpu"), line)


def test_a_model_that_scores_all_alike_is_ranked_last():
    ranks = ranking.ranks(torch.zeros(2), torch.zeros(10))
    figures = ranking.of_queries([ranks], ["mrr", "ndcg@10"])
    assert (figures["mrr"].item(), figures["ndcg@10"].item()) == (1 / 11, 0)
