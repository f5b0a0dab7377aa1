"""Running torch code for its shapes alone, while counting the bytes that its tensors would take.

The tensors are ordinary ones on the CPU, so autocast and the choice of kernels work as in training.
But the weights, and all that is computed from them, are *hollow*: they lie on one stretch of
address space that is never written, and no kernel runs on them. Whatever follows from the tokens
alone is really computed, so code that branches on positions, masks or routing runs as it is. That
is what torch's fake tensors cannot do.
"""

import mmap
import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from launcher.compat import torch_dispatch

_MOST_REAL_VALUES = 2**20
"""A larger tensor is hollow, whatever it is made from."""
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)
_RANKINGS = ("aten::topk", "aten::sort")


class _Layout(NamedTuple):
    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype


class _Argument(NamedTuple):
    """An output that is one of the operation's own tensors."""

    place: int


_outputs: dict[object, Any] = {}
"""By an operation and its inputs' layouts. Most meta kernels are slow, being written in Python."""


class HollowRun:
    def __init__(self) -> None:
        self.live = self.peak = self.operations = 0
        """`live` is the bytes of the tensors that were made in `running` and still exist."""
        self._space = mmap.mmap(-1, mmap.PAGESIZE)
        self._hollow: set[int] = set()
        self._known: dict[int, weakref.ref[Any]] = {}

    def running(self) -> AbstractContextManager[object]:
        return torch_dispatch.intercepting(self._run)

    def hollow(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """One that stands for a weight, and is not counted."""
        tensor = self._hollow_tensor(_layout(torch.empty(shape, dtype=dtype, device="meta")))
        self._note(tensor, counted=False)
        return tensor

    def take_peak(self) -> int:
        """The most that was live since the last call."""
        peak, self.peak = self.peak, self.live
        return peak

    def _run(self, operation: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch_dispatch.only_makes_a_view(operation):
            return operation(*args, **kwargs)
        self.operations += 1
        inputs = list(_tensors((args, tuple(kwargs.values()))))
        for tensor in inputs:
            self._note(tensor, counted=False)
        is_hollow = any(id(one.untyped_storage()) in self._hollow for one in inputs)
        key = operation, _key(args), _key(tuple(kwargs.items()))
        if key not in _outputs:
            _outputs[key] = _on_meta(operation, args, kwargs, inputs)
        layouts = _outputs[key]
        if layouts is NotImplemented:  # It needs values, and a hollow tensor's are zeros.
            if is_hollow and torch_dispatch.writes_to_an_argument(operation):
                raise NotImplementedError(f"{operation} needs its tensors' values")
            outputs = operation(*args, **kwargs)
        elif is_hollow or _is_large(layouts):
            outputs = self._made(layouts, inputs)
            if operation.name().startswith(_RANKINGS):
                _spread(outputs[1], operation, args, kwargs)
        else:
            outputs = operation(*args, **kwargs)
        for tensor in _tensors(outputs):
            self._note(tensor, counted=True)
        self.peak = max(self.peak, self.live)
        return outputs

    def _made(self, layout: Any, inputs: list[Tensor]) -> Any:
        if isinstance(layout, _Argument):
            return inputs[layout.place]
        if isinstance(layout, _Layout):
            if layout.dtype.is_floating_point or _is_large(layout):
                return self._hollow_tensor(layout)
            return torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype).zero_()
        if isinstance(layout, tuple | list):
            return type(layout)(self._made(one, inputs) for one in layout)
        return layout

    def _hollow_tensor(self, layout: _Layout) -> Tensor:
        shape, strides, dtype = layout
        if 0 in shape:
            return torch.empty(shape, dtype=dtype)
        size = dtype.itemsize * (1 + sum((n - 1) * s for n, s in zip(shape, strides, strict=True)))
        if size > len(self._space):
            self._space = mmap.mmap(-1, 1 << size.bit_length(), mmap.MAP_PRIVATE | _NO_RESERVE)
        storage = torch.frombuffer(self._space, dtype=torch.uint8, count=size).untyped_storage()
        self._hollow.add(id(storage))
        return torch.empty(0, dtype=dtype).set_(storage, 0, shape, strides)

    def _note(self, tensor: Tensor, counted: bool) -> None:
        storage = tensor.untyped_storage()
        if (key := id(storage)) in self._known:
            return
        size = storage.nbytes() * counted

        def freed(_: object) -> None:
            self.live -= size
            self._hollow.discard(key)
            del self._known[key]

        self.live += size
        self._known[key] = weakref.ref(storage, freed)


def _layout(tensor: Tensor) -> _Layout:
    return _Layout(tensor.shape, tensor.stride(), tensor.dtype)


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for one in value:
            yield from _tensors(one)


def _key(value: object) -> object:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_key, value)) if isinstance(value, tuple | list) else (type(value), value)


def _is_large(layout: object) -> bool:
    if isinstance(layout, _Layout):
        return torch.Size(layout.shape).numel() > _MOST_REAL_VALUES
    return isinstance(layout, tuple | list) and any(map(_is_large, layout))


def _on_meta(operation: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]) -> Any:
    """The outputs' layouts, or NotImplemented if they depend on values."""
    grouped, twins = torch_dispatch.is_grouped_product(operation), []

    def twin(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return [twin(one) for one in value]
        if not isinstance(value, Tensor):
            return torch.device("meta") if isinstance(value, torch.device) else value
        twins.append(
            torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
        )
        return twins[-1]

    def described(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return (list if isinstance(value, list) else tuple)(map(described, value))
        if not isinstance(value, Tensor):
            return value
        own = (_Argument(place) for place, one in enumerate(twins) if one is value)
        return next(own, _layout(value))

    args, kwargs = twin(args), {name: twin(value) for name, value in kwargs.items()}
    if grouped:
        left, right = args[:2]
        groups = [len(args[2] if len(args) > 2 else kwargs["offs"])] * (
            left.ndim == right.ndim == 2
        )
        rows = left.shape[:-1] if left.ndim == right.ndim else left.shape[-2:-1]
        return described(left.new_empty(*groups, *rows, right.shape[-1]))
    try:
        return described(operation(*args, **kwargs))
    except (RuntimeError, NotImplementedError):
        needs_values = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
        if needs_values & {*operation.tags} or all(n.numel() <= _MOST_REAL_VALUES for n in inputs):
            return NotImplemented
        raise


def _spread(indices: Tensor, operation: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Give each row of a ranking different winners, as a router does that balances its experts."""
    place = 2 if operation.name() == "aten::topk" else 1
    along = args[place] if len(args) > place else kwargs.get("dim", -1)
    if 0 < indices.numel() <= _MOST_REAL_VALUES:
        rows = indices.movedim(along, -1)
        rows.copy_(torch.arange(rows.numel()).view(rows.shape) % args[0].shape[along])
