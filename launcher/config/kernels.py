"""The values of `engine.kernels`."""

from typing import Literal, get_args

KernelName = Literal["experts", "lora", "mlp", "rms_norm", "rope"]
KERNEL_NAMES: tuple[str, ...] = get_args(KernelName)
"""In the order of `auto`."""
