"""Presets and people's own engine files train on two ranks, to plain PEFT's result."""

import json

import pytest

from launcher.checks.plan import check
from launcher.config.engine_file import presets
from launcher.distributed.control import Control
from launcher.stages import worker
from tests.models.test_quantized import NF4
from tests.ranks import on_ranks
from tests.training import runs

pytestmark = pytest.mark.ranks


@pytest.fixture(scope="module")
def expected(tmp_path_factory, llama):
    return runs.by_reference(runs.new_run(tmp_path_factory.mktemp("plain"), llama))


def _train(world, run):
    return worker.train(run, world, Control())


def assert_trains(file, folder, model, expected):
    run = runs.new_run(folder, model, engine={"config": str(file), "ranks_per_node": 2})
    report = check(run.config())
    run.write("plan", report.plan)
    assert on_ranks(2, _train, run) == [True, True]
    runs.assert_matches_reference(run, expected)


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[] if "low" in name else pytest.mark.slow) for name in presets()],
)
def test_a_preset_trains(name, llama, tmp_path, expected):
    assert_trains(name, tmp_path, llama, expected)


@pytest.mark.slow
def test_keys_without_their_stage3_prefix_replace_our_defaults(llama, tmp_path, expected):
    keys = ["prefetch_bucket_size", "max_reuse_distance", "max_live_parameters"]
    file = tmp_path / "zero.json"
    file.write_text(json.dumps({"zero_optimization": {"stage": 3} | dict.fromkeys(keys, 5000)}))
    assert_trains(file, tmp_path, llama, expected)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["deepspeed", "accelerate"])
def test_files_of_other_projects_train_as_they_are(kind, real_data, llama, tmp_path, expected):
    files = sorted((real_data / "configs" / kind).iterdir())
    assert files
    for file in files:
        assert_trains(file, tmp_path / file.stem, llama, expected)


@pytest.mark.slow
def test_an_fsdp_file_for_qlora_trains_a_4_bit_base(llama, tmp_path):
    (file := tmp_path / "fsdp.yaml").write_text(
        "distributed_type: FSDP\n"
        "fsdp_config:\n"
        "  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP\n"
        "  fsdp_cpu_ram_efficient_loading: true\n"
        "  fsdp_limit_all_gathers: true\n"
        "  fsdp_offload_params: true\n"
        "  fsdp_sharding_strategy: FULL_SHARD\n"
        "  fsdp_sync_module_states: true\n"
        "  fsdp_use_orig_params: false\n"
    )
    engine = {"config": str(file), "ranks_per_node": 2}
    run = runs.new_run(tmp_path, llama, engine=engine, model={"quantize": "nf4"})
    report = check(run.config())
    assert report.choice.engine.kind == "fsdp"
    assert not any("ignored" in warning for warning in report.warnings)
    run.write("plan", report.plan)
    assert on_ranks(2, _train, run) == [True, True]
    expected = runs.by_reference(run, quantization_config=NF4, device_map="cpu")
    runs.assert_matches_reference(run, expected)
