"""The built-in kernels, and putting those that a config asks for into a layer."""

from collections.abc import Sequence

from torch import nn

from launcher.compat.bitsandbytes import forget_inputs
from launcher.config.kernels import KERNEL_NAMES
from launcher.models.experts import fuse_experts
from launcher.models.kernels.kernel import install
from launcher.models.kernels.lora import LORA
from launcher.models.kernels.mlp import MLP
from launcher.models.kernels.norm import RMS_NORM

KERNELS = {kernel.name: kernel for kernel in (LORA, MLP, RMS_NORM)}


def fuse(layer: nn.Module, names: Sequence[str] = KERNEL_NAMES) -> None:
    """Within one layer, whose weights every engine gathers together.

    A module gets the first of the named kernels that takes it.
    """
    if "experts" in names:
        fuse_experts(layer)
    kernels = [KERNELS[name] for name in names if name in KERNELS]
    for module in layer.modules():
        if kernel := next((one for one in kernels if one.takes(module)), None):
            install(kernel, module)
        elif type(module).__name__ == "Linear8bitLt":
            module.register_forward_hook(forget_inputs)
