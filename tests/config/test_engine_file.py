import json

import pytest

from launcher.config.engine_file import engine_request, presets
from launcher.config.schema import Config
from launcher.errors import InputError

DEEPSPEED = """{
  // As DeepSpeed allows: comments and trailing commas.
  "zero_optimization": {
    "stage": 2,
    "offload_optimizer": {"device": "cpu"},
    "reduce_bucket_size": 5e8,
    "allgather_bucket_size": "auto",
  },
  "fp16": {"enabled": true, "initial_scale_power": 12},
  "bf16": {"enabled": "auto"},
  "train_batch_size": 64,
  "gradient_clipping": "auto",
  "optimizer": {"type": "Lion"},
  "steps_per_print": 10,
  "flops_profiler": {"enabled": true}
}
"""
ACCELERATE = """distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 3
  offload_param_device: cpu
  offload_optimizer_device: none
num_processes: 8
downcast_bf16: 'no'
"""


@pytest.fixture
def request_of(tmp_path):
    def read(text, name="engine.yaml", **engine):
        (tmp_path / name).write_text(text, newline="")
        return resolve(config=str(tmp_path / name), **engine)

    return read


def resolve(**engine):
    least = {"output": "run", "model": {"name": "a/b"}, "data": {"train": "a.jsonl"}}
    return engine_request(Config.model_validate({**least, "engine": engine}))


def test_a_deepspeed_file_gives_stage_offload_and_tuning_and_warns_of_the_rest(request_of):
    request, (ignored, overridden) = request_of(DEEPSPEED, "ds.json")
    assert (request.kind, request.zero_stage) == ("deepspeed", 2)
    assert (request.offload_optimizer, request.offload_parameters) == (True, False)
    assert request.deepspeed == {
        "zero_optimization": {"reduce_bucket_size": 500_000_000, "allgather_bucket_size": "auto"},
    }
    assert "flops_profiler is ignored" in ignored
    assert overridden.endswith(
        "fp16 (by model.dtype); train_batch_size (by train.batch_size); "
        "optimizer (by AdamW with train.learning_rate, train.adam_betas and train.adam_epsilon)."
    )


def test_tuning_that_would_spoil_the_adapter_is_turned_off(request_of):
    text = '{"zero_optimization": {"stage": 2, "round_robin_gradients": true}}'
    request, (warning,) = request_of(text)
    assert request.deepspeed == {"zero_optimization": {}}
    assert "round_robin_gradients is turned off" in warning


def test_tuning_that_cannot_be_followed_is_named_and_kept_from_deepspeed(request_of):
    offload = {"device": "cpu", "pin_memory": False, "ratio": 0.3}
    zero = {"stage": 2, "compute_grad_norm": False, "offload_optimizer": offload}
    request, (ignored, norm) = request_of(json.dumps({"zero_optimization": zero}))
    assert request.deepspeed == {"zero_optimization": {}}
    assert ignored.endswith("ignored in offload_optimizer: pin_memory, ratio.")
    assert "compute_grad_norm stays on" in norm


def test_an_accelerate_file_gives_its_deepspeed_settings_or_names_a_file(request_of):
    request, (warning,) = request_of(ACCELERATE)
    assert (request.zero_stage, request.offload_parameters) == (3, True)
    assert not request.offload_optimizer
    assert "num_processes" in warning
    direct = request_of(DEEPSPEED, "ds.json")[0]
    named = "distributed_type: DEEPSPEED\ndeepspeed_config: {deepspeed_config_file: ds.json}"
    assert request_of(named)[0] == direct


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("fsdp_sharding_strategy: FULL_SHARD", ("fsdp", True, False)),
        ("fsdp_sharding_strategy: 2", ("fsdp", False, False)),
        ("fsdp_sharding_strategy: NO_SHARD", ("ddp", True, False)),
        ("fsdp_reshard_after_forward: HYBRID_SHARD", ("fsdp", True, True)),
        ("fsdp_sharding_strategy: hybrid_shard_zero2", ("fsdp", False, True)),
        ("fsdp_version: 2, fsdp_reshard_after_forward: false", ("fsdp", False, False)),
    ],
)
def test_fsdp1_strategies_map_to_fsdp2(request_of, settings, expected):
    request, warnings = request_of(f"distributed_type: FSDP\nfsdp_config: {{{settings}}}")
    assert (request.kind, request.reshard_after_forward, request.shard_within_node) == expected
    assert not warnings


@pytest.mark.parametrize(("text", "name"), [(DEEPSPEED, "ds.json"), (ACCELERATE, "a.yaml")])
def test_a_file_saved_on_windows_reads_the_same(request_of, text, name):
    assert request_of("\ufeff\r\n" + text.replace("\n", "\r\n\r\n"), name) == request_of(text, name)


def test_the_runs_config_wins_over_the_file(request_of):
    request, _ = request_of(ACCELERATE, offload=False, activation_checkpointing=True, type="zero3")
    assert (request.offload_parameters, request.activation_checkpointing) == (False, True)
    assert request_of("distributed_type: NO")[0].kind == "ddp"
    with pytest.raises(InputError, match=r"^engine.type: is zero3, but .* selects ZeRO-2"):
        request_of(DEEPSPEED, type="zero3")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (DEEPSPEED.replace('"stage": 2', '"stage": 4'), ":4: stage: must be one of 0, 1, 2, 3"),
        (DEEPSPEED.replace('"stage": 2', '"stage": 2, "stage": 3'), ":4: stage: is given twice"),
        (DEEPSPEED.replace('"stage"', '"stag"'), ":3: zero_optimization: has no stage"),
        (DEEPSPEED.rstrip()[:-1], "is not valid JSON"),
        ('{"a": ' + "[" * 100_000, "is not valid JSON"),
        (ACCELERATE.replace("cpu", "gpu"), ":4: offload_param_device: must be one of"),
        ("distributed_type: MEGATRON_LM", ":1: distributed_type: must be one of"),
        ("distributed_type:", ":1: distributed_type: must be one of"),
        ("output: run", "has neither"),
    ],
    ids=range(9),
)
def test_a_wrong_file_is_refused_with_its_line(request_of, text, cause):
    with pytest.raises(InputError, match=cause):
        request_of(text)


def test_presets_go_by_name_and_have_no_ignored_setting():
    assert {"zero1", "zero2", "zero3", "zero3_offload"} <= presets().keys()
    for name, path in presets().items():
        request, warnings = resolve(config=name)
        assert request.zero_stage == json.loads(path.read_text())["zero_optimization"]["stage"]
        assert request.offload_parameters == ("offload" in name)
        assert not warnings
    with pytest.raises(InputError, match='Did you mean "zero3"'):
        resolve(config="/somewhere/zero3.json")
