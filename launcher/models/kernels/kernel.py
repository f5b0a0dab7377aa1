"""What a kernel is, and how it takes the place of a module's forward."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn


@dataclass(frozen=True)
class Kernel:
    name: str
    """As in `engine.kernels`."""
    takes: Callable[[Any], bool]
    """Whether it is meant for this module. No weight is read, so that may be a skeleton's."""
    forward: Callable[..., Any]
    """From the module and its arguments to its output.

    None sends a call that is not the plain case, as under PEFT's `disable_adapter()`, to the
    module's own forward. So do arguments that it has no parameters for.
    """


def install(kernel: Kernel, module: nn.Module) -> None:
    module.forward = partial(_dispatch, kernel, module)


def installed(module: nn.Module) -> Kernel | None:
    forward = vars(module).get("forward")
    if isinstance(forward, partial) and forward.func is _dispatch:
        kernel: Kernel = forward.args[0]
        return kernel
    return None


def runs_its_class(module: nn.Module) -> bool:
    """A forward that someone else has put on the instance stays."""
    return "forward" not in vars(module) or installed(module) is not None


def _dispatch(kernel: Kernel, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    outputs = kernel.forward(module, args[0]) if len(args) == 1 and not kwargs else None
    return type(module).forward(module, *args, **kwargs) if outputs is None else outputs
