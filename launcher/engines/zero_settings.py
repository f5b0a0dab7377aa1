"""The config that DeepSpeed is given."""

from typing import Any

from launcher.config.engine_request import EngineRequest
from launcher.config.schema import TrainConfig

_ALSO_WITHOUT_PREFIX = ("prefetch_bucket_size", "max_reuse_distance", "max_live_parameters")
"""DeepSpeed takes either spelling, but not a user's beside our default in the other."""


def deepspeed_config(
    request: EngineRequest, train: TrainConfig, hidden: int, gpus: bool
) -> dict[str, Any]:
    """The user's tuning, with "auto" resolved as transformers does, under the run's settings."""
    automatic = {
        "reduce_bucket_size": hidden**2,
        "stage3_prefetch_bucket_size": int(0.9 * hidden**2),
        "stage3_param_persistence_threshold": 10 * hidden,
    }
    tuning = {
        f"stage3_{key}" if key in _ALSO_WITHOUT_PREFIX else key: value
        for key, value in request.deepspeed.get("zero_optimization", {}).items()
    }
    # DeepSpeed's own bucket of 5e8 numbers is gigabytes, for gradients of an adapter.
    zero: dict[str, Any] = {"reduce_bucket_size": 2**24}
    if request.zero_stage == 3:
        # About one layer is fetched ahead. By itself, DeepSpeed keeps 1e9 parameters gathered.
        zero |= {"stage3_prefetch_bucket_size": 12 * hidden**2, "stage3_max_reuse_distance": 0}
    zero |= _resolved(tuning, automatic)
    zero["stage"] = request.zero_stage
    offload = {"device": "cpu", "pin_memory": gpus}
    if request.offload_optimizer:
        zero["offload_optimizer"] = offload
    if request.offload_parameters and request.zero_stage == 3:
        zero["offload_param"] = offload
    others = {key: value for key, value in request.deepspeed.items() if key != "fp16"}
    return _resolved(others, {}) | {
        "zero_optimization": zero,
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "managed_gradient_accumulation": False,  # Steps differ in their number of micro-batches.
        "gradient_clipping": train.max_grad_norm,
        "zero_force_ds_cpu_optimizer": False,  # That one is compiled at the start of each job.
    }


def _resolved(settings: dict[str, Any], automatic: dict[str, int]) -> dict[str, Any]:
    """An "auto" without a rule is left to DeepSpeed's default."""
    resolved: dict[str, Any] = {}
    for key, value in settings.items():
        if value != "auto":
            resolved[key] = _resolved(value, {}) if isinstance(value, dict) else value
        elif key in automatic:
            resolved[key] = automatic[key]
    return resolved
