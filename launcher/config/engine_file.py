"""A user's DeepSpeed JSON or accelerate YAML, joined with the `engine:` section.

The file selects engine, stage, offload and tuning. The run's config decides ranks, addresses,
batch, precision, optimizer and schedule.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import hjson

from launcher.config import tree
from launcher.config.engine_request import EngineRequest
from launcher.config.hints import for_spelling
from launcher.config.schema import Config
from launcher.errors import InputError

_KINDS = {"auto": "auto", "zero3": "deepspeed", "fsdp": "fsdp", "ddp": "ddp"}

_DECIDED_BY = {
    "train.batch_size": "train_batch_size train_micro_batch_size_per_gpu "
    "gradient_accumulation_steps managed_gradient_accumulation",
    "train.max_grad_norm": "gradient_clipping",
    "AdamW with train.learning_rate, train.adam_betas and train.adam_epsilon": "optimizer",
    "train.schedule": "scheduler",
    "model.dtype": "mixed_precision amp torch_autocast data_types",
    "slurm.nodes and engine.ranks_per_node": "num_machines num_processes",
    "the job's allocation": "main_process_ip main_process_port gpu_ids deepspeed_hostfile",
    "engine.activation_checkpointing": "activation_checkpointing",
}
_DECIDER = {key: decider for decider, keys in _DECIDED_BY.items() for key in keys.split()}

_SELECTING = (
    *("zero_stage", "offload_param_device", "offload_optimizer_device", "deepspeed_config"),
    *("fsdp_config", "fsdp_sharding_strategy", "fsdp_offload_params"),
    *("fsdp_reshard_after_forward", "fsdp_activation_checkpointing"),
)
_DEEPSPEED_TUNING = ("zero_optimization", "aio", "communication_data_type", "comms_logger")
# With round_robin_gradients, DeepSpeed trains rightly, but hands out scrambled whole tensors.
_CHANGES_RESULT = re.compile(
    r"round_robin_gradients|zero_quantized_\w+|zeropp_loco_param|mics_\w+|zenflow|reflow"
    r"|super_offload"
)
_WITHOUT_EFFECT = re.compile(
    # What only other launchers and trainers read, or what the engines here always do.
    r"steps_per_print|wall_clock_breakdown|zero_allow_untested_optimizer"
    r"|zero_force_ds_cpu_optimizer|compute_environment|debug|downcast_bf16|machine_rank"
    r"|main_training_function|rdzv_backend|same_network|tpu_\w+|use_cpu|enable_cpu_affinity"
    r"|deepspeed_multinode_launcher|zero3_init_flag|zero3_save_16bit_model|fsdp_version"
    r"|fsdp_(auto_wrap_policy|transformer_layer_cls_to_wrap|backward_prefetch(_policy)?"
    r"|forward_prefetch|cpu_ram_efficient_loading|state_dict_type|sync_module_states"
    r"|use_orig_params|limit_all_gathers)"
)
_FSDP1_STRATEGIES = (
    "FULL_SHARD",
    "SHARD_GRAD_OP",
    "NO_SHARD",
    "HYBRID_SHARD",
    "HYBRID_SHARD_ZERO2",
)
"""In torch's order, by which old files number them."""


def presets() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    # A wheel has them inside the package, a checkout beside it.
    files = [*package.glob("ds_configs/*.json")] or package.parent.glob("ds_configs/*.json")
    return {path.stem: path for path in sorted(files)}


def engine_request(config: Config) -> tuple[EngineRequest, list[str]]:
    """The request, and warnings about the file's settings that have no effect."""
    section = config.engine
    request: dict[str, Any] = {"kind": _KINDS[section.type]}
    warnings: list[str] = []
    if section.config:
        file = _read(_find(section.config), warnings)
        agrees = file["kind"] == request["kind"] and file.get("zero_stage", 3) == 3
        if section.type != "auto" and not agrees:
            selected = f"ZeRO-{file['zero_stage']}" if "zero_stage" in file else file["kind"]
            raise InputError(
                f"engine.type: is {section.type}, but {section.config} selects {selected}. "
                "Leave out one of engine.type and engine.config."
            )
        request = file
    if section.offload is not None:
        if section.offload and request["kind"] == "ddp":
            raise InputError("engine.offload: needs a sharding engine: zero3 or fsdp.")
        if request.get("offload_optimizer") and not section.offload:
            warnings.append(f"{section.config}: its offload is overridden by engine.offload.")
        request["offload_optimizer"] = section.offload
        request["offload_parameters"] = section.offload and request.get("zero_stage", 3) == 3
    if section.activation_checkpointing is not None:
        request["activation_checkpointing"] = section.activation_checkpointing
    if section.offload_activations:
        if section.activation_checkpointing is False:
            raise InputError(
                "engine.offload_activations: offloads what activation checkpointing keeps, but "
                "engine.activation_checkpointing is false. Leave out one of the two."
            )
        request["activation_checkpointing"] = True
    return EngineRequest(**request), warnings


def _find(name: str) -> Path:
    if name in presets():
        return presets()[name]
    if not Path(name).is_file():
        raise InputError(
            f"engine.config: {name} is neither a file nor a preset ({', '.join(presets())})."
            + for_spelling(Path(name).stem, presets())
        )
    return Path(name)


@dataclass
class _File:
    """Settings that are taken one by one, so that none is passed over in silence."""

    path: Path
    text: str
    warnings: list[str]
    overridden: dict[str, list[str]] = field(default_factory=dict)

    def error(self, key: str, problem: str) -> InputError:
        found = re.search(rf"""^[^#\n]*?\b{re.escape(key)}["']?\s*:""", self.text, re.MULTILINE)
        line = ":" + str(self.text.count("\n", 0, found.start()) + 1) if found else ""
        return InputError(f"{self.path}{line}: {key}: {problem}")

    def mapping(self, settings: dict[str, Any], key: str) -> dict[str, Any]:
        if not isinstance(value := settings.pop(key, None) or {}, dict):
            raise self.error(key, "must be a mapping.")
        return value

    def choice(self, key: str, value: Any, choices: tuple[str, ...]) -> str:
        for choice in choices:
            if str(value).strip().lower() == choice.lower():
                return choice
        near = for_spelling(str(value), choices)
        raise self.error(key, f'must be one of {", ".join(choices)}, not "{value}".{near}')

    def switch(self, settings: dict[str, Any], key: str) -> bool:
        return self.choice(key, settings.pop(key, None) or False, ("true", "false")) == "true"

    def offloads(self, key: str, device: Any) -> bool:
        device = self.choice(key, device or "none", ("none", "cpu", "nvme"))
        if device == "nvme":
            self.warnings.append(f"{self.path}: {key} goes to CPU memory, not to NVMe.")
        return device != "none"

    def leave(self, settings: dict[str, Any]) -> None:
        for key, value in settings.items():
            if value in ("auto", "all", None, {}, []) or _WITHOUT_EFFECT.fullmatch(key):
                continue
            if key in _DECIDER:
                self.overridden.setdefault(_DECIDER[key], []).append(key)
            elif str(value).lower() not in ("no", "false"):
                near = for_spelling(key, [*_DECIDER, *_DEEPSPEED_TUNING, *_SELECTING])
                self.warnings.append(f"{self.path}: {key} is ignored.{near}")


def _read(path: Path, warnings: list[str]) -> dict[str, Any]:
    file = _File(path, tree.read_text(path), warnings)
    is_json = path.suffix.lower() == ".json" or file.text.lstrip().startswith("{")
    settings = _json(file) if is_json else _yaml(file)
    keys = set(settings) if isinstance(settings, dict) else set()
    if not keys & {"distributed_type", "zero_optimization"}:
        raise InputError(
            f"engine.config: {path} has neither DeepSpeed's zero_optimization nor accelerate's "
            "distributed_type. To train without sharding, leave it out."
        )
    request = (_accelerate if "distributed_type" in settings else _deepspeed)(file, settings)
    if file.overridden:
        pairs = (f"{', '.join(keys)} (by {decider})" for decider, keys in file.overridden.items())
        warnings.append(f"{path}: overridden by the run's config: {'; '.join(pairs)}.")
    return request


def _yaml(file: _File) -> Any:
    problems: list[str] = []
    settings = tree.parse(file.text, str(file.path), problems).plain()
    if problems:
        raise InputError(*problems)
    return settings


def _json(file: _File) -> Any:
    def once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping = {}
        for key, value in pairs:
            if key in mapping:
                raise file.error(key, "is given twice. Keep one.")
            mapping[key] = value
        return mapping

    try:
        # As DeepSpeed does, so that comments and trailing commas work here too.
        return hjson.loads(file.text, object_pairs_hook=once_each)
    except hjson.HjsonDecodeError as error:
        raise InputError(f"{file.path}:{error.lineno}: is not valid JSON: {error.msg}.") from None
    except (RecursionError, OverflowError, IndexError, ValueError):
        raise InputError(f"{file.path}: is not valid JSON, or is nested too deeply.") from None


def _deepspeed(file: _File, settings: dict[str, Any]) -> dict[str, Any]:
    zero = file.mapping(settings, "zero_optimization")
    if "stage" not in zero:
        raise file.error("zero_optimization", "has no stage. Give 1, 2 or 3.")
    stage = int(file.choice("stage", zero.pop("stage"), ("0", "1", "2", "3")))
    offloads = {}
    for key, old_key in (
        ("offload_param", "cpu_offload_param"),
        ("offload_optimizer", "cpu_offload"),
    ):
        offload = file.mapping(zero, key)
        offloads[key] = file.switch(zero, old_key) | file.offloads(key, offload.pop("device", None))
        # Memory is pinned wherever there is a GPU, and all of the state is offloaded.
        as_always = (("pin_memory", True), ("ratio", 1))
        rest = [name for name, value in offload.items() if (name, value) not in as_always]
        if offloads[key] and (ignored := [name for name in rest if offload[name] != "auto"]):
            file.warnings.append(f"{file.path}: ignored in {key}: {', '.join(ignored)}.")
    if zero.pop("compute_grad_norm", True) not in (True, "auto"):
        file.warnings.append(
            f"{file.path}: compute_grad_norm stays on: the norm is logged, and clipping needs it."
        )
    for key in list(filter(_CHANGES_RESULT.fullmatch, zero)):
        if zero.pop(key) not in (None, False, -1, "auto"):
            file.warnings.append(f"{file.path}: {key} is turned off: it could alter the adapter.")
    if offloads["offload_param"] and stage < 3:
        file.warnings.append(f"{file.path}: offload_param is ignored below stage 3.")

    for key in ("fp16", "bf16"):
        if any(value != "auto" for value in file.mapping(settings, key).values()):
            file.overridden.setdefault("model.dtype", []).append(key)
    tuning = {key: settings.pop(key) for key in _DEEPSPEED_TUNING if key in settings}
    tuning["zero_optimization"] = zero
    file.leave(settings)
    if stage == 0:
        file.warnings.append(f"{file.path}: ZeRO stage 0 shards nothing, so the engine is ddp.")
        return {"kind": "ddp"}
    return {
        "kind": "deepspeed",
        "zero_stage": stage,
        "offload_parameters": offloads["offload_param"] and stage == 3,
        "offload_optimizer": offloads["offload_optimizer"],
        "deepspeed": tuning,
    }


def _accelerate(file: _File, settings: dict[str, Any]) -> dict[str, Any]:
    kind = settings.pop("distributed_type")
    kind = "NO" if kind is False else kind or ""  # Unquoted, NO is a switch.
    kind = file.choice(
        "distributed_type", kind, ("DEEPSPEED", "FSDP", "MULTI_GPU", "MULTI_CPU", "NO")
    )
    request: dict[str, Any] = {"kind": "ddp"}
    if kind == "DEEPSPEED":
        request = _accelerate_deepspeed(file, file.mapping(settings, "deepspeed_config"))
    elif kind == "FSDP":
        request = _accelerate_fsdp(file, file.mapping(settings, "fsdp_config"))
    file.leave(settings)
    return request


def _accelerate_deepspeed(file: _File, settings: dict[str, Any]) -> dict[str, Any]:
    if name := settings.pop("deepspeed_config_file", None):
        # accelerate looks in the working directory, and every other path here is the file's.
        paths = [file.path.parent / str(name), Path(str(name))]
        if not (path := next(filter(Path.is_file, paths), None)):
            raise file.error("deepspeed_config_file", f"there is no file {paths[0]}.")
        inner = _File(path, tree.read_text(path), file.warnings, file.overridden)
        if not isinstance(content := _json(inner), dict):
            raise InputError(f"{path}: does not hold a JSON object.")
        file.leave(settings)
        return _deepspeed(inner, content)
    stage = file.choice("zero_stage", settings.pop("zero_stage", 2), ("0", "1", "2", "3"))
    zero: dict[str, Any] = {"stage": stage}
    for key in ("offload_param", "offload_optimizer"):
        if file.offloads(f"{key}_device", settings.pop(f"{key}_device", None)):
            zero[key] = {"device": "cpu"}
    return _deepspeed(file, {**settings, "zero_optimization": zero})


def _accelerate_fsdp(file: _File, settings: dict[str, Any]) -> dict[str, Any]:
    strategy = "FULL_SHARD"
    # The second key is FSDP2's switch, and in newer FSDP1 files holds the strategy.
    for key in ("fsdp_reshard_after_forward", "fsdp_sharding_strategy"):
        if (value := settings.pop(key, None)) is not None:
            names = {"true": "FULL_SHARD", "false": "SHARD_GRAD_OP"}
            names |= {str(number): name for number, name in enumerate(_FSDP1_STRATEGIES, 1)}
            strategy = file.choice(key, names.get(str(value).lower(), value), _FSDP1_STRATEGIES)
    offload = file.switch(settings, "fsdp_offload_params")
    checkpointing = file.switch(settings, "fsdp_activation_checkpointing") or None
    file.leave(settings)
    if strategy == "NO_SHARD":
        return {"kind": "ddp", "activation_checkpointing": checkpointing}
    return {
        "kind": "fsdp",
        "offload_parameters": offload,
        "offload_optimizer": offload,
        "reshard_after_forward": strategy in ("FULL_SHARD", "HYBRID_SHARD"),
        "shard_within_node": strategy.startswith("HYBRID"),
        "activation_checkpointing": checkpointing,
    }
