import dataclasses

import pytest

from launcher.config import hints, peers
from launcher.config.loading import load
from launcher.config.schema import Config
from launcher.config.shapes import Shape
from launcher.errors import InputError

KEYS = list(Shape.of(Config).dotted_keys())
SECTIONS = {
    section: [key.rpartition(".")[2] for key in KEYS if key.rpartition(".")[0] == section]
    for section in {key.rpartition(".")[0] for key in KEYS}
}


@pytest.fixture
def said(tmp_path):
    (tmp_path / "run.yaml").write_text("output: o\nmodel: {name: m}\ndata: {train: t}\n")

    def problem(override):
        with pytest.raises(InputError) as refusal:
            load(tmp_path / "run.yaml", [override if "=" in override else f"{override}=1"])
        return str(refusal.value)

    return problem


@pytest.mark.parametrize(
    "override",
    [
        *("train.logging_steps", "task.loss_type", "train.min_lr_rate"),
        *("slurm.cpus_per_node", "slurm.gpus_per_task", "slurm.cpu_memory", "slurm.output"),
        *("data.min_length", "model.type", "task.beta1", "evaluate.batch_size", "merge.output"),
        *("evaluate.max_steps", "merge.slurm.nodes", "task.type=ipo", "engine.type=zero2"),
        *("model.quantize=int4", "adapter.type=dora", "retrain.gate.metric=accuracy@5"),
    ],
)
def test_no_key_or_value_of_another_meaning_is_suggested(said, override):
    assert "Did you mean" not in said(override)


@pytest.mark.parametrize(
    ("override", "hint"),
    [
        ("train.gradient_accumulation_steps", "global batch size: set it to the per-device size x"),
        ("micro_batch_size", "global batch size: set it to the per-device size x"),
        ("batch_size", '"batch_size" under `train:`? It is the global batch size'),
        ("train.cutoff_len", '"max_length" under `data:`?'),
        ("train.save_steps", '"checkpoint_steps"?'),
        ("train.merge", '"merge" at the top'),
        ("trackers.report_to", '"use"?'),
        ("merge.slurm.mem", '"memory"?'),
        ("engine.stage", "ZeRO-3"),
        ("train.LearningRate", '"learning_rate"?'),
        ("model.dtype=bf16", '"bfloat16"?'),
    ],
)
def test_a_true_hint_is_given(said, override, hint):
    assert hint in said(override)


def test_a_slip_leads_to_its_own_key_or_to_none():
    found = tried = 0
    for section, names in SECTIONS.items():
        for name in names:
            cuts = [(name[:n], name[n], name[n + 1 :]) for n in range(len(name))]
            slips = {a + c for a, _, c in cuts} | {a + c[:1] + b + c[1:] for a, b, c in cuts}
            for slip in slips - set(names):
                meant = hints.misspelt(slip, names)
                assert meant in (name, None), (section, slip)
                found, tried = found + (meant == name), tried + 1
    assert found > 0.8 * tried


def test_every_key_that_a_hint_names_exists():
    from peft import LoraConfig

    of_peft = {f"adapter.{field.name}" for field in dataclasses.fields(LoraConfig)}
    assert set(peers.SAME.values()) <= {*KEYS, *of_peft}


def test_no_key_of_transformers_or_trl_is_taken_for_a_slip():
    from trl import DPOConfig, GRPOConfig, ModelConfig, SFTConfig

    classes = (SFTConfig, DPOConfig, GRPOConfig, ModelConfig)
    theirs = {field.name for one in classes for field in dataclasses.fields(one)}
    taken = {
        (name, slip)
        for names in SECTIONS.values()
        for name in theirs - set(names)
        if (slip := hints.misspelt(name, names))
    }
    assert not taken
