"""Every engine, topology, architecture and adapter gives the result of transformers and PEFT."""

import peft
import pytest
import torch

from tests import tiny
from tests.matrix import slow_except
from tests.training import runs

pytestmark = pytest.mark.ranks

SHARDED = ("fsdp", "zero3")
ADAPTERS = {
    "dora": {"r": 4, "lora_alpha": 8, "use_dora": True},
    "rslora": {"r": 4, "lora_alpha": 8, "use_rslora": True, "rank_pattern": {"q_proj": 1}},
    "oft": {"type": "oft", "oft_block_size": 8},
    "boft": {"type": "boft", "boft_block_size": 8},
    "hra": {"type": "hra", "r": 4},
    "road": {"type": "road", "group_size": 8},
    "whole-ends": {"r": 4, "lora_alpha": 8, "modules_to_save": ["embed_tokens", "lm_head"]},
    "lora-ends": {"r": 4, "lora_alpha": 8, "target_modules": ["embed_tokens", "v_proj", "lm_head"]},
    "last-layer": {"r": 4, "lora_alpha": 8, "target_modules": ["v_proj"], "layers_to_transform": 1},
}


@pytest.fixture(scope="module")
def expected(llama, tmp_path_factory):
    return runs.by_reference(runs.new_run(tmp_path_factory.mktemp("reference"), llama))


@pytest.mark.parametrize(
    ("engine", "ranks"),
    slow_except(
        [("ddp", 1), ("ddp", 3), ("fsdp", 3), ("zero3", 3), ("zero2-offload", 2)],
        [(engine, ranks) for engine in runs.ENGINES for ranks in (1, 2, 3)],
    ),
)
def test_result_does_not_depend_on_engine_or_ranks(engine, ranks, llama, expected, tmp_path):
    run = runs.new_run(tmp_path, llama)
    assert runs.train(run, engine, ranks)
    runs.assert_matches_reference(run, expected)


def test_sharding_within_nodes_gives_the_same_result(llama, expected, tmp_path):
    run = runs.new_run(tmp_path, llama)
    assert runs.train(run, "fsdp-node", 4, nodes=2)
    runs.assert_matches_reference(run, expected)


@pytest.mark.parametrize("engine", slow_except([("zero3",)], [("ddp",), ("fsdp",), ("zero3",)]))
def test_activation_checkpointing_changes_nothing(engine, llama, expected, tmp_path):
    run = runs.new_run(tmp_path, llama)
    assert runs.train(run, engine, 2, checkpointing=True)
    runs.assert_matches_reference(run, expected)


@pytest.mark.parametrize(
    ("architecture", "engine"),
    slow_except(
        [("qwen3", "ddp"), ("gemma2", "ddp"), ("gpt2", "fsdp"), ("qwen3_moe", "zero3")],
        [
            (architecture, engine)
            for architecture in ("qwen3", "gemma2", "gpt2", "qwen3_moe")
            for engine in ("ddp", *SHARDED)
        ],
    ),
)
def test_architectures_are_packed_and_right(architecture, engine, tmp_path, capsys):
    base = tiny.model(tmp_path / "base", architecture)
    run = runs.new_run(tmp_path, base, adapter={"target_modules": "all-linear"})
    assert runs.train(run, engine, 1 if engine == "ddp" else 2)
    assert "warning: this model" not in capsys.readouterr().out
    runs.assert_matches_reference(run, runs.by_reference(run))


@pytest.mark.parametrize("engine", slow_except([("ddp",)], [("ddp",), ("fsdp",), ("zero3",)]))
def test_recurrent_layers_are_trained_padded(engine, tmp_path, capsys):
    options = {"r": 4, "lora_alpha": 8, "target_modules": ["in_proj", "x_proj"]}
    base = tiny.model(tmp_path / "base", "mamba")
    run = runs.new_run(tmp_path, base, adapter=options, train={"steps": 3})
    assert runs.train(run, engine, 2)
    assert "warning: this model" not in capsys.readouterr().out
    runs.assert_matches_reference(run, runs.by_reference(run, peft.LoraConfig(**options)))


@pytest.mark.parametrize(
    ("kind", "engine"),
    slow_except(
        [("dora", "zero3"), ("oft", "fsdp"), ("whole-ends", "zero3"), ("rslora", "fsdp")],
        [(kind, engine) for kind in ADAPTERS for engine in ("ddp", *SHARDED)],
    ),
)
def test_adapter_kinds_train_and_resume_right(kind, engine, llama, tmp_path):
    run = runs.new_run(tmp_path, llama, adapter=ADAPTERS[kind])
    assert not runs.train(run, engine, 2, stop_after_lines=4)
    assert runs.train(run, engine, 2)
    options = {"type": "lora", "target_modules": "all-linear"} | ADAPTERS[kind]
    config = peft.get_peft_config({"peft_type": options.pop("type").upper(), **options})
    runs.assert_matches_reference(run, runs.by_reference(run, config))


@pytest.mark.parametrize(
    ("dtype", "engine"),
    slow_except(
        [("bfloat16", "fsdp"), ("float16", "zero3")],
        [(dtype, engine) for dtype in ("bfloat16", "float16") for engine in runs.ENGINES],
    ),
)
def test_half_precision_follows_float32(dtype, engine, llama, expected, tmp_path, capsys):
    run = runs.new_run(tmp_path, llama, model={"dtype": dtype})
    assert runs.train(run, engine, 2)
    assert "warning: this model" not in capsys.readouterr().out
    runs.assert_follows_reference(run, expected, dtype)


def test_a_base_stored_in_bfloat16_trains_as_if_loaded_in_float32(tmp_path):
    """Gemma's embedding scale and DoRA's first magnitudes would both show a rounding."""
    base = tiny.model(tmp_path / "base", "gemma2")
    runs.reference.base(base, dtype=torch.bfloat16).save_pretrained(base)
    run = runs.new_run(tmp_path, base, adapter=ADAPTERS["dora"])
    assert runs.train(run)
    config = peft.LoraConfig(target_modules="all-linear", **ADAPTERS["dora"])
    runs.assert_matches_reference(run, runs.by_reference(run, config))
