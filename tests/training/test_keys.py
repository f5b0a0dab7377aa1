"""The keys of the optimizer and its schedule, against transformers and PEFT."""

import itertools
import re

import peft
import pytest
import torch

from launcher.checks.plan import check
from launcher.cli.check import show
from launcher.config import rules
from launcher.config.schema import Config, TrainConfig
from launcher.data.batches import checkpoint_due, evaluation_due
from launcher.training.schedule import learning_rate
from tests import reference
from tests.federated import reference as federation
from tests.federated import runs as federated
from tests.matrix import slow_except
from tests.training import runs

KEYS = {
    "learning_rate": 5e-4,
    "min_learning_rate": 2e-4,
    "warmup_steps": 0,
    "warmup_ratio": 0.3,
    "adam_betas": [0.7, 0.9],
    "adam_epsilon": 1e-3,
    "loraplus_ratio": 8,
}
ADAPTERS = {
    "plain": {"target_modules": "all-linear"},
    "dora": {"target_modules": "all-linear", "use_dora": True},
    "ends": {"target_modules": ["embed_tokens", "v_proj", "lm_head"]},
}
LEAST = {"output": "run", "model": {"name": "a/b"}, "data": {"train": "a.jsonl"}}


@pytest.mark.parametrize(
    ("schedule", "floor"),
    [("constant", 0), ("linear", 0), ("linear", 1e-5), ("cosine", 0), ("cosine", 1e-5)],
)
def test_rates_are_those_of_transformers(schedule, floor):
    for ratio, steps in itertools.product((0, 0.03, 0.07, 0.1, 0.5), (2, 7, 30, 100)):
        train = TrainConfig(schedule=schedule, min_learning_rate=floor, warmup_ratio=ratio)
        optimizer, theirs = reference.optimizer_and_schedule(torch.nn.Linear(1, 1), train, steps)
        for step in range(1, steps + 1):
            assert learning_rate(train, step, steps) == pytest.approx(theirs.get_last_lr()[0])
            optimizer.step()
            theirs.step()


def test_a_ratio_leaves_a_run_of_one_step_something_to_learn():
    assert learning_rate(TrainConfig(learning_rate=1e-3, warmup_ratio=0.05), 1, 1) == 1e-3


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("kind", "first", "second"),
    slow_except(
        [("dora", "zero3", "fsdp"), ("ends", "ddp", "zero2")],
        [
            ("dora", "zero3", "fsdp"),
            ("ends", "ddp", "zero2"),
            ("ends", "fsdp-offload", "zero3-offload"),
            ("plain", "zero1", "zero3-persistent"),
            ("dora", "zero2-offload", "ddp"),
        ],
    ),
)
def test_all_keys_hold_across_a_change_of_engine(kind, first, second, llama, tmp_path):
    options = {"r": 4, "lora_alpha": 8} | ADAPTERS[kind]
    run = runs.new_run(tmp_path, llama, adapter=options, train=KEYS)
    assert not runs.train(run, first, 2, stop_after_lines=4)
    assert runs.train(run, second, 2)
    expected = runs.by_reference(run, peft.LoraConfig(**options))
    runs.assert_matches_reference(run, expected)
    torch.testing.assert_close(runs.adapter(run.adapter), expected.adapter, atol=1e-6, rtol=0)


@pytest.mark.ranks
def test_clients_of_a_federation_follow_the_keys(llama, tmp_path):
    sections = {"train": KEYS, "federated": {"local_epochs": 2, "rounds": 1}}
    run = federated.new_run(tmp_path, llama, **sections)
    federated.train(run)
    expected = federation.federate(llama, federated.CLIENTS, federated.HELD_OUT, run.config())
    torch.testing.assert_close(runs.adapter(run.adapter), expected.adapters[1], atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("per_epoch", "steps"),
    [(1, [10, 20]), (3, [4, 7, 10, 14, 17, 20, 24]), (4, [3, 5, 8, 10, 13, 15, 18, 20, 23])],
)
def test_each_epoch_gets_its_number_with_the_last_at_its_end(per_epoch, steps):
    train = TrainConfig(
        batch_size=4, steps=24, evals_per_epoch=per_epoch, checkpoints_per_epoch=per_epoch
    )
    assert [n for n in range(1, 25) if checkpoint_due(train, 37, n, late=False)] == steps
    assert [n for n in range(25) if evaluation_due(train, 37, n)] == sorted({0, *steps, 24})
    assert checkpoint_due(train, 37, 1, late=True)


def test_more_per_epoch_than_steps_is_every_step():
    train = TrainConfig(batch_size=4, epochs=3, evals_per_epoch=5)
    assert all(evaluation_due(train, 8, step) for step in range(7))


@pytest.mark.ranks
def test_a_run_evaluates_by_epoch_and_logs_it(llama, tmp_path, capfd):
    train = {"steps": 7, "evals_per_epoch": 2, "learning_rate": 1e-3}
    run = runs.new_run(tmp_path, llama, train=train)
    assert runs.train(run)
    evaluated = [line["step"] for line in runs.metrics(run) if "eval_loss" in line]
    assert evaluated == [0, 2, 3, 5, 6, 7]
    assert runs.column(run, "epoch") == pytest.approx([n / 3 for n in range(1, 8)])
    norm = runs.column(run, "grad_norm")[2]
    line = r"^\d+-\d\d-\d\d \d\d:\d\d:\d\d  step 3/7  epoch 1.00  loss \S+  rate 0.001  "
    line += f"grad norm {norm:.3g} "
    assert re.search(line, capfd.readouterr().out, re.MULTILINE)


@pytest.mark.ranks
def test_checkpoints_are_saved_at_the_ends_of_epochs(llama, tmp_path):
    train = {"steps": 7, "checkpoints_per_epoch": 1, "keep_checkpoints": 9}
    run = runs.new_run(tmp_path, llama, train=train)
    assert runs.train(run)
    assert [step for step in run.checkpoint_steps() if step] == [3, 6, 7]


@pytest.mark.parametrize(
    ("sections", "key", "cause"),
    [
        ({"train": {"warmup_ratio": 0.1, "warmup_steps": 2}}, "warmup_ratio", "warmup_steps"),
        ({"train": {"evals_per_epoch": 1, "eval_steps": 2}}, "evals_per_epoch", "eval_steps"),
        (
            {"train": {"checkpoints_per_epoch": 1, "checkpoint_steps": 2}},
            "checkpoints_per_epoch",
            "checkpoint_steps",
        ),
        ({"train": {"min_learning_rate": 0.1}}, "min_learning_rate", "not a fraction"),
        (
            {"train": {"min_learning_rate": 1e-5, "schedule": "constant"}},
            "min_learning_rate",
            "constant",
        ),
        ({"train": {"loraplus_ratio": 4}, "adapter": {"type": "oft"}}, "loraplus_ratio", "oft"),
        ({"train": {"early_stopping": 2, "eval_steps": 1}}, "early_stopping", "data.eval"),
        ({"train": {"early_stopping": 2}, "federated": {"rounds": 1}}, "early_stopping", "rounds"),
    ],
)
def test_keys_that_cannot_hold_are_refused_with_the_cause(sections, key, cause):
    found = rules.conflicts(Config.model_validate(LEAST | sections))
    assert any(keys[0] == f"train.{key}" and cause in problem for keys, problem in found)


def test_the_plan_shows_batch_rate_and_scale(llama, tmp_path, capsys):
    adapter = {"r": 4, "lora_alpha": 12, "use_rslora": True}
    show(check(runs.new_run(tmp_path, llama, adapter=adapter, train=KEYS).config()), brief=True)
    said = " ".join(capsys.readouterr().out.split())
    assert "LoRA rank 4, alpha 12, so a scale of 6 (rsLoRA)" in said
    assert "global batch size 6," in said
    assert "Rate 0.0005, cosine decay to 0.0002 after 3 steps of warm-up;" in said
    assert "the B matrices 0.004" in said
