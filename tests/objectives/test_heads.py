"""Classifiers, reward models, ORPO and SimPO have the losses of plain transformers and TRL."""

import pytest
import torch
from datasets import Dataset
from sklearn import metrics
from torch.nn import functional
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from launcher.runs import exhibits
from launcher.tasks.classification import _macro_f1
from tests.matrix import slow_except
from tests.objectives import cases
from tests.tasks import cases as task_cases
from tests.tasks import peers
from tests.training import runs

pytestmark = pytest.mark.ranks

ONE_STEP = {"steps": 1, "max_grad_norm": 0, "batch_size": 7, "warmup_steps": 0}
ON_A_CPU = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
PROBLEMS = ("single_label", "multi_label", "regression")


def one_step(folder, base, rows, task, engine):
    first = {"init_from": str(folder / "first")}
    run = runs.new_run(folder, base, rows, rows, task=task, train=ONE_STEP, adapter=first)
    assert runs.train(run, engine, 1 if engine == "ddp" else 2)
    return run


def with_head(folder, base, **settings):
    model = AutoModelForSequenceClassification.from_pretrained(base, **settings)
    heads = [name for name, _ in model.named_modules() if name.endswith(("pooler", "ifier"))]
    return peers.first_adapter(folder / "first", model, "SEQ_CLS", modules_to_save=heads or None)


@pytest.mark.parametrize(
    ("problem", "architecture", "engine"),
    slow_except(
        [
            ("single_label", "llama", "zero3"),
            ("multi_label", "bert", "ddp"),
            ("regression", "bert", "ddp"),
        ],
        [
            (problem, architecture, engine)
            for problem in PROBLEMS
            for architecture in ("bert", "llama")
            for engine in ("ddp", "fsdp", "zero3")
        ],
    ),
)
def test_a_classifier_has_the_loss_and_figures_of_plain_code(
    problem, architecture, engine, tmp_path
):
    base, rows = task_cases.base(tmp_path / "base", architecture), cases.labelled(7, problem)
    model = with_head(tmp_path, base, num_labels=1 if problem == "regression" else 3)
    weights = {"single_label": "balanced", "multi_label": {"B": 3}}.get(problem)
    run = one_step(
        tmp_path, base, rows, {"type": "classification", "class_weights": weights}, engine
    )
    logits = cases.logits(model, AutoTokenizer.from_pretrained(base), rows)
    start, labels = runs.metrics(run)[0], [row["label"] for row in rows]
    if problem == "regression":
        loss = plain = functional.mse_loss(logits[:, 0], torch.tensor(labels))
        mae = metrics.mean_absolute_error(labels, logits.detach())
        assert start["eval_mae"] == pytest.approx(mae, abs=1e-5)
    else:
        if problem == "single_label":
            true = torch.tensor([["blue", "green", "red"].index(label) for label in labels])
            loss = functional.cross_entropy(logits, true, 7 / (3 * true.bincount()))
            plain, chosen = functional.cross_entropy(logits, true), logits.argmax(1)
            matrix = exhibits.read(run).by_step[0].confusion
            names = run.plan().model.head.labels
            counts = [[matrix[right].get(given, 0) for given in names] for right in names]
            assert counts == metrics.confusion_matrix(true, chosen).tolist()
        else:
            true = torch.tensor([[float(name in label) for name in "abc"] for label in labels])
            plain, chosen = functional.binary_cross_entropy_with_logits(logits, true), logits > 0
            weights = torch.tensor([1.0, 3, 1])
            loss = functional.binary_cross_entropy_with_logits(logits, true, pos_weight=weights)
        assert start["eval_accuracy"] == pytest.approx(metrics.accuracy_score(true, chosen))
        f1 = metrics.f1_score(true, chosen, average="macro")
        assert start["eval_macro_f1"] == pytest.approx(f1) and f1 > 0
    assert start["eval_loss"] == pytest.approx(plain.item(), abs=1e-5)
    peers.assert_step(run, model, loss, tolerance=1e-5)


def test_the_parts_of_macro_f1_spread_as_the_figure_does_over_samples():
    draw = torch.Generator().manual_seed(0)

    def parts():
        true = torch.multinomial(torch.tensor([6.0, 3, 1]), 400, True, generator=draw)
        wrong = torch.randint(3, (400,), generator=draw)
        chosen = torch.where(torch.rand(400, generator=draw) < 0.6, true, wrong)
        return _macro_f1(*(functional.one_hot(one, 3).bool() for one in (true, chosen)))

    samples = torch.stack([parts() for _ in range(400)])
    assert samples.std(1).mean().item() / 20 == pytest.approx(samples.mean(1).std().item(), rel=0.1)


def rendered(base, rows):
    """TRL ends each answer with EOS, which is ChatML's end of turn."""
    tokenizer = AutoTokenizer.from_pretrained(base, pad_token="<|endoftext|>")
    options = {"add_generation_prompt": True, "tokenize": False}
    asked = ([{"role": "user", "content": row["prompt"]}] for row in rows)
    prompts = (tokenizer.apply_chat_template(one, **options) for one in asked)
    return tokenizer, [row | {"prompt": text} for row, text in zip(rows, prompts, strict=True)]


@pytest.mark.parametrize(
    ("loss", "engine"),
    slow_except(
        [("orpo", "fsdp"), ("simpo", "ddp")],
        [(loss, engine) for loss in ("orpo", "simpo") for engine in ("ddp", "fsdp", "zero3")],
    ),
)
def test_orpo_and_simpo_are_trls_and_take_no_reference(loss, engine, tmp_path):
    from trl.experimental import cpo, orpo

    base, rows = task_cases.base(tmp_path / "base", "llama"), task_cases.preferences(7)
    model = peers.first_adapter(tmp_path / "first", peers.language_model(base), "CAUSAL_LM")
    run = one_step(tmp_path, base, rows, {"type": "dpo", "loss": loss}, engine)
    assert not list(run.state.glob("start-*"))
    common = ON_A_CPU | {"output_dir": str(tmp_path / "trl"), "remove_unused_columns": False}
    kind, settings = orpo.ORPOTrainer, orpo.ORPOConfig(**common)
    if loss == "simpo":
        kind, settings = (
            cpo.CPOTrainer,
            cpo.CPOConfig(loss_type=loss, cpo_alpha=0, beta=2, **common),
        )
    tokenizer, texts = rendered(base, rows)
    trainer = kind(
        model, settings, train_dataset=Dataset.from_list(texts), processing_class=tokenizer
    )
    expected = trainer.compute_loss(model, trainer.data_collator(list(trainer.train_dataset)))
    assert runs.column(run, "eval_loss")[0] == pytest.approx(expected.item(), abs=1e-5)
    peers.assert_step(run, model, expected, tolerance=1e-5)


@pytest.mark.parametrize("engine", slow_except([("ddp",)], [("ddp",), ("fsdp",), ("zero3",)]))
def test_a_reward_model_has_trls_loss_with_margins(engine, tmp_path):
    from trl import RewardConfig, RewardTrainer

    base, rows = task_cases.base(tmp_path / "base", "llama"), task_cases.preferences(7)
    rows = [row | ({"margin": number / 4} if number else {}) for number, row in enumerate(rows)]
    model = with_head(tmp_path, base, num_labels=1)
    task = {"type": "reward", "margin": 0.7, "center_rewards": 0.05}
    run = one_step(tmp_path, base, rows, task, engine)
    turns = [
        {
            side: [
                {"role": "user", "content": row["prompt"]},
                {"role": "assistant", "content": row[side]},
            ]
            for side in ("chosen", "rejected")
        }
        | {"margin": row.get("margin", 0.7)}
        for row in rows
    ]
    settings = RewardConfig(str(tmp_path / "trl"), center_rewards_coefficient=0.05, **ON_A_CPU)
    tokenizer = AutoTokenizer.from_pretrained(base, pad_token="<|endoftext|>")
    trainer = RewardTrainer(
        model, settings, train_dataset=Dataset.from_list(turns), processing_class=tokenizer
    )
    expected = trainer.compute_loss(model, trainer.data_collator(list(trainer.train_dataset)))
    peers.assert_step(run, model, expected, tolerance=1e-5)
