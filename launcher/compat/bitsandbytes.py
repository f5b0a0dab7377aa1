"""What bitsandbytes does on import, and what it keeps in its autograd contexts."""

from __future__ import annotations

import logging
import sys
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor, nn


def import_offline() -> None:
    """Import it, if it is installed, before PEFT does so for its first adapter of any kind.

    On some CPUs its import would fetch code from the hub and run it, or else tell the user to set
    trust_remote_code. That kernel serves only packed weights, which are never made here.
    """
    if "bitsandbytes" in sys.modules or not find_spec("bitsandbytes"):
        return
    log = logging.getLogger("bitsandbytes.backends.cpu.ops")
    log.addFilter(lambda record: "kernels-community" not in str(record.msg))
    kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = ModuleType("kernels")
    try:
        import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels


def forget_inputs(module: nn.Module, inputs: object, outputs: Tensor) -> None:
    """A forward hook for a frozen int8 layer, which keeps them for its weight's gradient.

    It does so even under activation checkpointing.
    """
    context: Any = outputs.grad_fn
    if hasattr(context, "tensors"):
        context.tensors = None, None, None
    elif hasattr(context, "A"):  # On a CPU.
        context.A = None
