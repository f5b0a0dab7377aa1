"""The built-in kernels, and putting those that a config asks for into a layer."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

from torch import nn
from transformers import GradientCheckpointingLayer

from launcher.compat.bitsandbytes import forget_inputs
from launcher.config.kernels import KERNEL_NAMES
from launcher.models.experts import fuse_experts
from launcher.models.kernels import compiler
from launcher.models.kernels.kernel import Kernel, Slot, install
from launcher.models.kernels.lora import LORA
from launcher.models.kernels.mlp import MLP
from launcher.models.kernels.norm import RMS_NORMS
from launcher.models.kernels.qkv import QKV, qkv_of, share
from launcher.models.kernels.rope import ROPES, rope_of, route

KERNELS = [LORA, QKV, MLP, *RMS_NORMS, *ROPES]

Offer = Callable[[nn.Module], Kernel | None]
"""Gives the kernel for a module, if it has one."""


@compiler.as_written()
def fuse(
    layer: nn.Module, names: Sequence[str] = KERNEL_NAMES, users: Mapping[str, Offer] | None = None
) -> list[Slot]:
    """Within one layer, whose weights every engine gathers together.

    A module gets the first of the named kernels that takes it. No weight is read.
    """
    slots: list[Slot] = []
    for name in names:
        if name == "experts":
            slots += fuse_experts(layer)
        elif name != "attention":  # That is chosen for the whole model, in models/attention/.
            slots += _install_all(layer, (users or {}).get(name) or partial(_built_in, name))
    for module in layer.modules():
        if type(module).__name__ == "Linear8bitLt":
            module.register_forward_hook(forget_inputs)
    return slots


def _built_in(name: str, module: nn.Module) -> Kernel | None:
    return next((one for one in KERNELS if one.name == name and one.takes(module)), None)


def _install_all(layer: nn.Module, offer: Offer) -> Iterator[Slot]:
    for module in layer.modules():
        if (qkv := qkv_of(module)) and (kernel := offer(qkv)):
            share(qkv)
            yield install(kernel, qkv)
        if "forward" in vars(module):  # An earlier kernel's, or someone else's.
            continue
        # Activation checkpointing lies in such a layer's own `forward`.
        if not isinstance(module, GradientCheckpointingLayer) and (kernel := offer(module)):
            yield install(kernel, module)
        elif (rope := rope_of(module)) and (kernel := offer(rope)):
            route(module, rope)
            yield install(kernel, rope)
