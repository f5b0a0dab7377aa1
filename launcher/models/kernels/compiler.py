"""The one way to `torch.compile`: small functions of rows, compiled once for any number of them.

Where compiling is off or has failed, a function runs as it is written.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import wraps
from types import FunctionType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])
Runner = Callable[[Callable[..., Any], tuple[Any, ...]], Any]


@dataclass
class _CompilerState:
    on: bool = False
    runner: Runner | None = None


_state = _CompilerState()


def turn(on: bool) -> None:
    """For the whole process. It starts off."""
    _state.on = on


def is_on() -> bool:
    return _state.on


@contextmanager
def run_by(runner: Runner) -> Iterator[None]:
    """Meanwhile each call of a compiled function is `runner(function, arguments)`, to count it."""
    before, _state.runner = _state.runner, runner
    try:
        yield
    finally:
        _state.runner = before


def compiled(function: Function) -> Function:
    """For a function of positional arguments that autograd does not follow.

    The first dimension of each tensor with two or more is the number of rows, which may change
    from call to call. All else is compiled in: other sizes, dtypes, and arguments that are no
    tensors. The function runs without autocast.
    """
    variants: dict[object, Callable[..., Any]] = {}

    @wraps(function)
    def call(*arguments: Any) -> Any:
        tensors = [one for one in arguments if isinstance(one, Tensor)]
        with torch.no_grad(), torch.autocast(tensors[0].device.type, enabled=False):
            if _state.runner:
                return _state.runner(function, arguments)
            if not _state.on or any(len(one) < 2 for one in tensors if one.ndim > 1):
                return function(*arguments)
            key = tuple(map(_signature, arguments))
            if key not in variants:
                own = FunctionType(function.__code__.replace(), function.__globals__)
                variants[key] = torch.compile(own, fullgraph=True, dynamic=False)
            detached = [one.detach() if isinstance(one, Tensor) else one for one in arguments]
            for one in detached:
                if isinstance(one, Tensor) and one.ndim > 1:
                    torch._dynamo.mark_dynamic(one, 0)
            return variants[key](*detached)

    return cast(Function, call)


def _signature(value: Any) -> object:
    if not isinstance(value, Tensor):
        return value
    return value.dtype, value.device, value.shape[value.ndim > 1 :], value.stride()
