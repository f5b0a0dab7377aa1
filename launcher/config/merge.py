"""The `merge:` section."""

from typing import Literal

from pydantic import Field

from launcher.config.fields import Section, Size
from launcher.config.slurm import Resources


class MergeConfig(Section):
    """How the adapter is folded into its base."""

    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The weights' dtype. `auto` is the base's, or float32 for a small update or a float32 run."""
    format: Literal["safetensors", "bin"] = "safetensors"
    """`bin` writes `pytorch_model.bin`, for tools that read nothing else."""
    max_shard_size: Size = Field(default=5 * 1024**3, gt=0)
    """The most that one weights file holds, unless a single tensor is larger."""
    device: str = Field(default="cpu", pattern=r"^(cpu|cuda(:\d+)?)$")
    """Where the arithmetic runs: `cpu`, `cuda` or `cuda:N`."""
    compare: bool = False
    """Compare logits with plain PEFT's above 1B parameters too. This loads the whole model."""
    slurm: Resources | None = None
    """The merge job's own resources. It takes the rest from `slurm:`, but for GPUs and sizes."""
