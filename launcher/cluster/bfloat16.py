"""GPUs before Ampere compute in bfloat16 without their tensor cores and fused attention."""

import re

from launcher.config.schema import Config

_BEFORE_AMPERE = re.compile(r"(?<![a-z0-9])([pv]100|p40|t4|(rtx[-_ ]?)?2080)(?!\d)")


def slow_bfloat16(gpu: str) -> str:
    return (
        f"model.dtype: the {gpu} has no hardware for bfloat16, so training is much slower and "
        "may need more memory than planned. Leave model.dtype at auto, which takes float16 there."
    )


def bfloat16_warnings(config: Config) -> list[str]:
    """Before the queue, where `slurm.gpu_type` tells. The result would be right, so no error."""
    old = _BEFORE_AMPERE.search(((config.slurm and config.slurm.gpu_type) or "").lower())
    return [slow_bfloat16(old[1].upper())] if old and config.model.dtype == "bfloat16" else []
