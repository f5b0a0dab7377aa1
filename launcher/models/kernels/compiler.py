"""The one way to `torch.compile`: small functions of rows, compiled once for any number of them.

Where compiling is off or has failed, a function runs as it is written.
"""

import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import wraps
from itertools import pairwise
from types import FunctionType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from launcher.compat.torch_compile import mark_rows_dynamic, without_compile_workers
from launcher.models.precision import rounding
from launcher.models.trial import tensors_in
from launcher.threads import alongside

Function = TypeVar("Function", bound=Callable[..., Any])
Runner = Callable[[Callable[..., Any], tuple[Any, ...]], Any]

_ROWS = 1031
"""The compiler tunes for its first call, so that has many rows. A prime leaves a partial block."""
_PATIENCE = 600
"""Seconds for which one compilation counts as progress."""


@dataclass(frozen=True)
class Observer:
    """What a rank wants to hear of the compiler."""

    heartbeat: Callable[[], None] = lambda: None
    compiled: Callable[[], None] = lambda: None
    failed: Callable[[str], None] = lambda cause: None


@dataclass
class _CompilerState:
    on: bool = False
    observer: Observer = field(default_factory=Observer)
    has_worked: bool = False
    variants: dict[object, Callable[..., Any] | None] = field(default_factory=dict)
    """By function and kind of arguments. None is for one that has failed."""
    runner: Runner | None = None


_state = _CompilerState()


def turn(on: bool, observer: Observer | None = None) -> None:
    """For the whole process. It starts off."""
    _state.on, _state.observer = on, observer or Observer()
    _state.variants = {key: one for key, one in _state.variants.items() if one}


def is_on() -> bool:
    return _state.on


@contextmanager
def run_by(runner: Runner) -> Iterator[None]:
    """Meanwhile each call of a compiled function is `runner(function, arguments)`."""
    before, _state.runner = _state.runner, runner
    try:
        yield
    finally:
        _state.runner = before


@contextmanager
def as_written() -> Iterator[None]:
    """Meanwhile nothing is compiled, as for a trial on a stand-in."""
    with run_by(lambda function, arguments: function(*arguments)):
        yield


@contextmanager
def compiling() -> Iterator[None]:
    """Around the first call of anything from `torch.compile`."""
    observer, deadline = _state.observer, time.monotonic() + _PATIENCE

    def beat(over: threading.Event) -> None:
        while not over.wait(0.5) and time.monotonic() < deadline:
            observer.heartbeat()

    with alongside(beat), warnings.catch_warnings(action="ignore"), without_compile_workers():
        yield
    observer.compiled()


def compiled(function: Function) -> Function:
    """For a function of positional arguments that autograd does not follow.

    The first dimension of each tensor with two or more is the number of rows, which may change
    from call to call. All else is compiled in: other sizes, strides, dtypes, and arguments that
    are no tensors. With one row, or a tensor that is not row-major, it runs as it is written.
    """

    @wraps(function)
    def call(*arguments: Any) -> Any:
        device = next(one.device for one in arguments if isinstance(one, Tensor))
        # The compiler would make a variant for each dtype of autocast, even of one that is off.
        with torch.no_grad(), torch.autocast(device.type, torch.float16, False, False):
            if _state.runner:
                return _state.runner(function, arguments)
            if not (_state.on and all(map(_is_regular, arguments))):
                return function(*arguments)
            given = tuple(map(_canonical, arguments))
            key = function, *map(_signature, given)
            if key not in _state.variants:
                _state.variants[key] = _variant(function, given)
            variant = _state.variants[key]
            return variant(*_with_any_rows(given)) if variant else function(*given)

    return cast(Function, call)


def _has_rows(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 1


def _with_any_rows(arguments: Sequence[Any]) -> Sequence[Any]:
    """For every call, since a graph may hold only up to a size, as with a GPU's 32-bit indices.

    Beyond it, torch would otherwise compile for each number of rows, and raise at the eighth.
    """
    for one in filter(_has_rows, arguments):
        mark_rows_dynamic(one)
    return arguments


def _is_regular(value: Any) -> bool:
    """The strides of any other layout would depend on the number of rows."""
    if not _has_rows(value):
        return True
    if len(value) < 2 or value.is_contiguous():
        return len(value) > 1
    strides = [step for size, step in zip(value.shape, value.stride(), strict=True) if size > 1]
    return all(outer > inner for outer, inner in pairwise([*strides, 0]))


def _canonical(value: Any) -> Any:
    """The same memory, less what the compiler would tell apart to no purpose."""
    if not isinstance(value, Tensor):
        return value
    if 1 in value.shape:
        steps = zip(value.shape, value.stride(), strict=True)
        value = value.as_strided(value.shape, [step if size > 1 else 1 for size, step in steps])
    return value.detach()


def _signature(value: Any) -> object:
    if not isinstance(value, Tensor):
        return type(value), value
    return value.dtype, value.device, value.shape[value.ndim > 1 :], value.stride()


def _variant(function: Callable[..., Any], given: tuple[Any, ...]) -> Callable[..., Any] | None:
    """The function compiled for such arguments, if it then computes what it does as written."""
    # torch keeps at most eight variants for one code object.
    own = FunctionType(
        function.__code__.replace(), function.__globals__, argdefs=function.__defaults__
    )
    ours, theirs = ([_enlarged(one) for one in given] for _ in range(2))
    expected = function(*theirs)
    try:
        with compiling():
            variant: Callable[..., Any] = torch.compile(own, fullgraph=True, dynamic=False)
            found = variant(*_with_any_rows(ours))
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:  # Each missing tool fails in a way of its own.
        _state.on = _state.has_worked  # Every further attempt would take seconds to fail.
        _state.observer.failed(_cause(error))
        return None
    _state.has_worked = True
    if not _alike(tensors_in([found, ours]), tensors_in([expected, theirs])):
        _state.observer.failed(f"compiled, {function.__name__} gives other values")
        return None
    return variant


def _enlarged(value: Any) -> Any:
    """A copy, whose rows repeat."""
    if not _has_rows(value):
        return value.clone() if isinstance(value, Tensor) else value
    rows = value.index_select(0, torch.arange(_ROWS, device=value.device) % len(value))
    return value.new_empty_strided(rows.shape, value.stride()).copy_(rows)


def _alike(found: list[Tensor], expected: list[Tensor]) -> bool:
    """This is for faults that only many rows bring out. Admission is the sharper test."""
    dtypes = [one.dtype for one in expected if one.is_floating_point()]
    tolerance = max(map(rounding, dtypes), default=0.0)
    for ours, theirs in zip(found, expected, strict=True):
        finite = theirs.isfinite()
        ours, theirs = (one.float().where(finite, 0) for one in (ours, theirs))
        if not (ours - theirs).abs().max() <= tolerance * theirs.abs().max():
            return False
    return True


def _cause(error: BaseException) -> str:
    """A compiler's own line, if it has said one."""
    said = map(str.strip, str(error).splitlines())
    lines = [line for line in said if line and not line.endswith("raised:")] or [repr(error)]
    return next((line for line in lines if "fatal error" in line), lines[0])[-200:].rstrip(".")
