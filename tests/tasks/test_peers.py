"""Loss and gradients are those of sentence-transformers, plain transformers and TRL."""

import math

import peft
import pytest
import torch

from launcher.runs.folder import Setup
from tests.matrix import slow_except
from tests.tasks import cases, peers
from tests.training import runs

pytestmark = pytest.mark.ranks

ONE_STEP = {"steps": 1, "max_grad_norm": 0, "batch_size": 7}
ROWS = cases.queries(7)
BI_ENCODERS = {
    "bert": {"pooling": "cls", "query_instruction": "q: ", "passage_instruction": "p: "},
    "llama": {"pooling": "last", "matryoshka": [32, 8]},
    "roberta": {"pooling": "mean", "distill": True},
    "mpnet": {"pooling": "mean"},
    "distilbert": {"pooling": "mean"},
    "gpt2": {"pooling": "mean"},
}


def one_step(folder, kind, base, engine, **sections):
    first = {"init_from": str(folder / "first")}
    run = cases.new_run(folder, kind, base, train=ONE_STEP, adapter=first, **sections)
    assert runs.train(run, engine, 1 if engine == "ddp" else 2)
    return run


@pytest.mark.parametrize(
    ("architecture", "engine"),
    slow_except(
        [("bert", "zero3"), ("llama", "fsdp"), ("roberta", "ddp"), ("mpnet", "ddp")],
        [(name, engine) for name in BI_ENCODERS for engine in ("ddp", "fsdp", "zero3")],
    ),
)
def test_a_bi_encoder_has_the_ranking_loss_of_the_whole_step(architecture, engine, tmp_path):
    """One positive and two hard negatives for each query, over ranks and several micro-batches."""
    base, task = cases.base(tmp_path / "base", architecture), BI_ENCODERS[architecture]
    model = peers.bi_encoder(base, task["pooling"])
    unused = {"exclude_modules": ["pooler.dense"]}
    adapted = peers.first_adapter(
        tmp_path / "first", model[0].model, "FEATURE_EXTRACTION", **unused
    )
    run = one_step(tmp_path, "embedding", base, engine, task=task)
    used = run.read("setup", Setup).batching.mode
    assert used == ("padded" if architecture in ("mpnet", "lfm2") else "packed")
    prompts = (task.get(f"{side}_instruction", "") for side in ("query", "passage"))
    loss = peers.ranking_loss(model, ROWS, task.get("matryoshka"), *prompts)
    if task.get("distill"):
        groups = [[row["query"], *row["pos"], *row["neg"]] for row in ROWS]
        vectors = torch.stack([model(model.preprocess(g))["sentence_embedding"] for g in groups])
        cosines = torch.cosine_similarity(vectors[:, :1], vectors[:, 1:], dim=2)
        loss = loss + peers.teacher_loss(cosines / 0.02, ROWS)
    peers.assert_step(run, adapted, loss)


@pytest.mark.parametrize(
    ("architecture", "engine"),
    slow_except(
        [("bert", "zero3"), ("llama", "fsdp"), ("distilbert", "ddp")],
        [
            (name, engine)
            for name in ("bert", "roberta", "distilbert", "llama", "gemma2", "lfm2")
            for engine in ("ddp", "fsdp", "zero3")
        ],
    ),
)
def test_a_reranker_has_the_loss_of_its_groups(architecture, engine, tmp_path):
    base, distill = cases.base(tmp_path / "base", architecture), engine != "ddp"
    if architecture in cases.ENCODERS:
        kind, question, model = "classifier", None, peers.classifier(base)
        heads = [name for name, _ in model.named_modules() if name.endswith(("pooler", "ifier"))]
        model = peers.first_adapter(tmp_path / "first", model, "SEQ_CLS", modules_to_save=heads)
    else:
        kind, question = "reranker", "Relevant?"
        model = peers.first_adapter(tmp_path / "first", peers.language_model(base), "CAUSAL_LM")
    run = one_step(tmp_path, kind, base, engine, task={"distill": distill})
    found = torch.stack([peers.scores(model, base, row, question) for row in ROWS])
    peers.assert_step(run, model, peers.group_loss(found, ROWS, distill))


@pytest.mark.parametrize(
    ("architecture", "engine"),
    slow_except(
        [("llama", "zero3")],
        [("llama", "zero3"), ("llama", "fsdp"), *(("lfm2", e) for e in ("ddp", "fsdp", "zero3"))],
    ),
)
def test_dpo_is_trls_against_the_model_that_the_run_started_with(architecture, engine, tmp_path):
    """At step 1 the two are the same, so step 2 is compared, from the checkpoint of step 1."""
    base = cases.base(tmp_path / "base", architecture)
    start = peers.first_adapter(tmp_path / "first", peers.language_model(base), "CAUSAL_LM")
    train = ONE_STEP | {"steps": 2, "checkpoint_steps": 1, "learning_rate": 2e-3}
    first = {"init_from": str(tmp_path / "first")}
    run = cases.new_run(tmp_path, "dpo", base, train=train, adapter=first, task={"beta": 0.2})
    assert runs.train(run, engine, 2)
    assert runs.column(run, "loss")[0] == pytest.approx(math.log(2), abs=1e-5)
    assert runs.column(run, "eval_accuracy")[0] == 0.5
    moved = peft.PeftModel.from_pretrained(
        peers.language_model(base), run.checkpoints / "step-1", is_trainable=True
    )
    reference = start.merge_and_unload()
    loss = peers.dpo_loss(moved, reference, base, cases.preferences(7), 0.2, tmp_path / "trl")
    assert abs(loss.item() - math.log(2)) > 0.05
    peers.assert_step(run, moved, loss, step=2)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["embedding", "classifier", "reranker", "dpo"])
def test_without_an_adapter_the_second_step_is_the_peers_too(kind, tmp_path):
    """The peer gets the weights of step 1, as the result of a run that ends there."""
    base = cases.base(tmp_path / "base", cases.KINDS[kind][0])
    one, two = (
        cases.new_run(
            tmp_path / str(steps),
            kind,
            base,
            train=ONE_STEP | {"steps": steps, "schedule": "constant", "learning_rate": 1e-4},
            adapter={"type": "none"},
        )
        for steps in (1, 2)
    )
    assert runs.train(one) and runs.train(two, "zero3", 2)
    if kind == "embedding":
        model = peers.bi_encoder(one.model, "mean")
        loss = peers.ranking_loss(model, ROWS)
    elif kind == "dpo":
        model, reference = peers.language_model(one.model), peers.language_model(base)
        loss = peers.dpo_loss(model, reference, base, cases.preferences(7), 0.1, tmp_path / "trl")
    else:
        question = cases.KINDS[kind][1].get("question")
        model = (peers.language_model if question else peers.classifier)(one.model)
        found = torch.stack([peers.scores(model, base, row, question) for row in ROWS])
        loss = peers.group_loss(found, ROWS)
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), math.inf).item()
    first, second = runs.column(two, "loss")
    assert second == pytest.approx(loss.item(), abs=1e-4) and abs(first - second) > 1e-3
    assert runs.column(two, "grad_norm")[1] == pytest.approx(norm, rel=1e-4)
