"""The `merge:` section."""

from typing import Literal

from pydantic import Field

from launcher.config.fields import Section, Size
from launcher.config.slurm import Resources


class MergeConfig(Section):
    """How the adapter is folded into its base."""

    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The dtype of the merged weights. `auto` is the base's dtype, or float32 if the update is
    small or the run trained in float32. An FP8 or MXFP4 release counts as bfloat16, whatever the
    run trained in."""
    format: Literal["safetensors", "bin"] = "safetensors"
    """The format of the weight files. `bin` writes `pytorch_model.bin`, for tools that read nothing
    else."""
    max_shard_size: Size = Field(default=5 * 1024**3, gt=0)
    """The maximum size of one weights file. Only a single larger tensor exceeds it."""
    device: str = Field(default="cpu", pattern=r"^(cpu|cuda(:\d+)?)$")
    """The device that does the arithmetic: `cpu`, `cuda` or `cuda:N`."""
    compare: bool = False
    """Compare the merged model's logits with plain PEFT's even if it has more than 1B parameters.
    This loads the whole model."""
    slurm: Resources | None = None
    """The merge job's own resources. What is left out is taken from `slurm.side_jobs`,
    whose keys it has."""
