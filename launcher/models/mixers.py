"""Keeps state-space layers from bypassing the adapter on their output projection."""

import inspect
from contextlib import suppress
from functools import cache
from typing import Any

from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn


def call_adapted_outputs(base: nn.Module) -> None:
    """In training, such a layer hands `out_proj.weight` to one fused kernel if that is installed.

    Otherwise it uses separate kernels, which have a backward pass too, and calls the module.
    """
    for module in base.modules():
        adapted = isinstance(getattr(module, "out_proj", None), BaseTunerLayer)
        layer: type = type(module)
        if adapted and _has_fused_path(layer):
            module.register_forward_pre_hook(_leave_training)


@cache
def _has_fused_path(layer: type) -> bool:
    methods = (one for own in layer.__mro__ if own is not nn.Module for one in vars(own).values())
    with suppress(OSError):
        sources = map(inspect.getsource, filter(inspect.isfunction, methods))
        return any("outproj_weight" in source for source in sources)
    return False


def _leave_training(module: nn.Module, _: Any) -> None:
    module.training = False  # Its children, with the adapter's dropout, stay as they are.
