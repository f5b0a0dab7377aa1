"""Keeps state-space layers from bypassing an adapted or a quantized projection."""

import inspect
from contextlib import suppress
from functools import cache
from typing import Any

from torch import nn

_FUSED = {"outproj_weight": ("out_proj",), "mamba_inner_fn": ("x_proj", "out_proj")}
"""What shows a fused kernel in a layer's source, and the projections whose weights it takes."""


def call_projections(base: nn.Module) -> None:
    """In training, such a layer hands bare weights to one fused kernel if that is installed.

    Otherwise it uses separate kernels, which have a backward pass too, and calls the modules.
    """
    for module in base.modules():
        layer: type = type(module)
        taken = _taken_by_kernel(layer) if hasattr(module, "out_proj") else ()
        if any(
            type(one) is not nn.Linear for name, one in module.named_children() if name in taken
        ):
            module.register_forward_pre_hook(_leave_training)


@cache
def _taken_by_kernel(layer: type) -> tuple[str, ...]:
    methods = (one for own in layer.__mro__ if own is not nn.Module for one in vars(own).values())
    with suppress(OSError):
        source = "".join(map(inspect.getsource, filter(inspect.isfunction, methods)))
        return next((names for sign, names in _FUSED.items() if sign in source), ())
    return ()


def _leave_training(module: nn.Module, _: Any) -> None:
    module.training = False  # Its children, with the adapter's dropout, stay as they are.
