"""What a kernel is, and how it takes the place of a module's forward."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn


@dataclass(frozen=True)
class Kernel:
    name: str
    """As in `engine.kernels`. The forms of one kernel share it."""
    takes: Callable[[Any], bool]
    """Whether it is meant for this module. No weight is read, so that may be a skeleton's."""
    forward: Callable[..., Any]
    """From the module and its arguments to its output.

    None sends a call that is not the plain case, as under PEFT's `disable_adapter()`, to the
    module's own forward.
    """
    any_arguments: bool = False
    """Without this, it gets only the calls that have one positional argument."""
    otherwise: Callable[..., Any] | None = None
    """Like `forward`, for the calls that it does not compute, in place of the module's own."""
    compare: Callable[[Any, torch.device], bool] | None = None
    """Its own comparison, for modules that are too large to be copied in float32."""


@dataclass(eq=False)
class Slot:
    """A kernel in one module."""

    kernel: Kernel
    module: nn.Module
    on: bool = True
    trial: Callable[["Slot", tuple[Any, ...], dict[str, Any]], bool] | None = None
    """If there is one, it sees each call first, and says whether the kernel may have that."""


def install(kernel: Kernel, module: nn.Module) -> Slot:
    slot = Slot(kernel, module)
    module.forward = partial(_dispatch, slot)
    return slot


def installed(module: nn.Module) -> Kernel | None:
    slot = _slot(module)
    return slot.kernel if slot and slot.on else None


def runs_its_class(module: nn.Module) -> bool:
    """A forward that someone else has put on the instance stays."""
    return "forward" not in vars(module) or _slot(module) is not None


def _slot(module: nn.Module) -> Slot | None:
    forward = vars(module).get("forward")
    return forward.args[0] if isinstance(forward, partial) and forward.func is _dispatch else None


def _dispatch(slot: Slot, /, *args: Any, **kwargs: Any) -> Any:
    kernel, module, outputs = slot.kernel, slot.module, None
    fits = slot.on and (kernel.any_arguments or (len(args) == 1 and not kwargs))
    if fits and (slot.trial is None or slot.trial(slot, args, kwargs)):
        outputs = kernel.forward(module, *args, **kwargs)
    if outputs is not None:
        return outputs
    return (kernel.otherwise or type(module).forward)(module, *args, **kwargs)
