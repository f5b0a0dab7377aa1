"""The base's weights stay in their files until an engine places them, one tensor at a time.

transformers maps a checkpoint into memory, and copies only what it casts or converts. With those
two put off, and dequantizing too, every rank can have the whole model at hand without holding it.
"""

import ctypes
import gc
import mmap
from bisect import bisect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn

from launcher import events
from launcher.compat.transformers import (
    Convert,
    Sources,
    converting_with,
    reading_with,
    was_converted,
)
from launcher.errors import InputError, RunError
from launcher.models.dequantizing import QuantizedTensor

State = dict[str, Tensor | QuantizedTensor]
"""A checkpoint's tensors, by their keys."""


@dataclass
class Weights:
    dtype: torch.dtype
    """Of the frozen parameters, unless the architecture wants some in float32."""
    dtypes: dict[Tensor, torch.dtype] = field(default_factory=dict)
    fusions: dict[Tensor, Callable[[], Tensor]] = field(default_factory=dict)
    """For each placeholder, what stacks, dequantizes or quantizes the values that it stands for."""
    encoded: dict[Tensor, QuantizedTensor] = field(default_factory=dict)
    """The parameters that are one quantized tensor of the checkpoint."""

    def value(self, parameter: Tensor) -> Tensor:
        return self.fusions[parameter]() if parameter in self.fusions else parameter.data

    def take(self, parameter: Tensor) -> Callable[[], Tensor]:
        """Forget a parameter that leaves the model, and return what gives its values."""
        self.dtypes.pop(parameter, None)
        self.encoded.pop(parameter, None)
        return self.fusions.pop(parameter, parameter.detach)

    def place(
        self,
        parameter: Tensor,
        device: torch.device | str,
        copy: bool = False,
        share: slice | None = None,
    ) -> None:
        """Give a parameter its values, dtype and device. Whatever is trained is float32.

        With `copy` or a `share`, it gets memory of its own in place of the file's. Of its values in
        a row, only the `share` is read. The others are left undefined.
        """
        dtype = self.dtypes.get(parameter, self.dtype)
        stored = self.take(parameter)()
        if stored.is_floating_point():
            dtype = torch.float32 if parameter.requires_grad else dtype
            if share is None:
                parameter.data = stored.to(device, dtype, copy=copy)
            else:
                parameter.data = torch.empty(stored.shape, dtype=dtype, device=device)
                parameter.data.view(-1)[share] = stored.reshape(-1)[share]
            if parameter.data_ptr() != stored.data_ptr():
                unmap(stored)
        else:
            parameter.data = stored.to(device)


def load_lazily(
    load: Callable[..., nn.Module], dtype: torch.dtype, state: State | None = None
) -> tuple[nn.Module, Weights]:
    """Run a `from_pretrained`, and return its model with what remains to be done to it.

    If there is a `state`, `load` gets it as its `state_dict`. With a transformers whose loader
    cannot be put off, the whole model is loaded.
    """
    try:
        return _Postponed(dtype).run(load, state)
    except (InputError, RunError, OSError, MemoryError):
        raise
    except Exception as error:  # A changed loader may fail in any way. A bad model fails again.
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
    gc.collect()
    if not dist.is_initialized() or dist.get_rank() == 0:
        events.warn(
            f"Loading lazily failed with transformers {transformers.__version__} ({cause}), so "
            "each rank loads the whole model into host memory. The result is the same. If memory "
            "runs out, use a release of transformers that docs/versions.md lists."
        )
    return _load_whole(load, dtype, state)


def _load_whole(
    load: Callable[..., nn.Module], dtype: torch.dtype, state: State | None
) -> tuple[nn.Module, Weights]:
    encoded = {key: one for key, one in (state or {}).items() if isinstance(one, QuantizedTensor)}
    decoded = {key: one.whole(dtype) for key, one in encoded.items()}
    model = load(state_dict=state | decoded) if state else load()
    origins = {decoded[key].data_ptr(): one for key, one in encoded.items()}
    weights = Weights(dtype, {parameter: parameter.dtype for parameter in model.parameters()})
    weights.encoded = {p: origins[p.data_ptr()] for p in weights.dtypes if p.data_ptr() in origins}
    return model, weights


class _Postponed:
    """What transformers would have done to each tensor. Its address tells it from the others."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.dtypes: dict[int, torch.dtype] = {}
        self.fusions: dict[int, Callable[[], Tensor]] = {}
        self.encoded: dict[int, QuantizedTensor] = {}
        self.converted = False

    def run(self, load: Callable[..., nn.Module], state: State | None) -> tuple[nn.Module, Weights]:
        tensors = {key: self._stand_in(one) for key, one in (state or {}).items()}
        with reading_with(self._read), converting_with(self._convert):
            model = load(state_dict=tensors) if state else load()
        weights = Weights(self.dtype)
        for tensor in chain(model.parameters(), model.buffers()):
            address = tensor.data_ptr()
            if address in self.dtypes:
                weights.dtypes[tensor] = self.dtypes[address]
            if address in self.encoded:
                weights.encoded[tensor] = self.encoded[address]
            if make := self._maker(tensor):
                weights.fusions[tensor] = make
            elif (self.fusions or self.encoded) and _starts_with_nan(tensor):
                raise RuntimeError("it copied a placeholder")
        if not weights.dtypes or (was_converted(model) and not self.converted):
            raise RuntimeError("its hooks had no effect")
        for buffer in model.buffers():
            if buffer in weights.dtypes:
                weights.place(buffer, "cpu")
        return model, weights

    def _stand_in(self, stored: Tensor | QuantizedTensor) -> Tensor:
        if isinstance(stored, Tensor):
            return stored
        tensor = placeholder(torch.empty(stored.shape, device="meta"), self.dtype)
        self.encoded[tensor.data_ptr()] = stored
        return tensor

    def _maker(self, tensor: Tensor) -> Callable[[], Tensor] | None:
        address = tensor.data_ptr()
        if address in self.encoded:
            return partial(_decoded, self.encoded[address], self.dtypes.get(address, self.dtype))
        return self.fusions.get(address)

    def _read(self, tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
        if dtype is None or not (dtype.is_floating_point and tensor.is_floating_point()):
            return tensor.to(dtype)
        self.dtypes[tensor.data_ptr()] = dtype
        return tensor

    def _convert(self, sources: Sources, convert: Convert) -> dict[str, Tensor]:
        self.converted = True
        parts = list(chain(*sources.values()))
        makers = {part: make for part in parts if (make := self._maker(part))}

        def value(part: Tensor) -> Tensor:
            return makers[part]() if part in makers else part

        def fuse(target: str) -> Tensor:
            fused = convert({key: list(map(value, each)) for key, each in sources.items()})[target]
            for part in parts:
                unmap(part)
            return fused

        # Many tensors of one pattern are a layer's experts.
        if len(parts) > len(sources) or makers:
            shapes = {key: [one.to("meta") for one in tensors] for key, tensors in sources.items()}
            results = convert(shapes)
            for target, shape in results.items():
                results[target] = placeholder(shape, shape.dtype)
                self.fusions[results[target].data_ptr()] = partial(fuse, target)
        else:
            results = convert(sources)
        if dtype := self.dtypes.get(parts[0].data_ptr()):
            self.dtypes.update({result.data_ptr(): dtype for result in results.values()})
        return results


def _starts_with_nan(tensor: Tensor) -> bool:
    return bool(tensor.numel() and tensor[(0,) * tensor.ndim].isnan())


def _decoded(weight: QuantizedTensor, dtype: torch.dtype) -> Tensor:
    values = weight.whole(dtype)
    unmap(weight.part("codes"))
    return values


def placeholder(like: Tensor, dtype: torch.dtype) -> Tensor:
    """A shape without memory. It is NaN, so that using it by mistake cannot go unnoticed."""
    return torch.full((), torch.nan, dtype=dtype).expand(like.shape)


def unmap(tensor: Tensor) -> None:
    """Take a mapped tensor's pages off this process's account. The file still backs them."""
    storage = tensor.untyped_storage()
    start = storage.data_ptr() + -storage.data_ptr() % mmap.PAGESIZE
    length = (storage.data_ptr() + storage.nbytes() - start) // mmap.PAGESIZE * mmap.PAGESIZE
    # Ordinary memory, such as that of an old pickled checkpoint, would come back as zeros.
    if length >= 2**18 and not storage.resizable() and _in_a_file(start):
        libc = ctypes.CDLL(None)
        libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)


def _in_a_file(address: int) -> bool:
    def span(line: bytes) -> list[int]:
        return [int(edge, 16) for edge in line.split()[0].split(b"-")]

    lines = Path("/proc/self/maps").read_bytes().splitlines()
    line = lines[bisect(lines, address, key=lambda line: span(line)[0]) - 1]
    return address in range(*span(line)) and line.split()[4] != b"0"
