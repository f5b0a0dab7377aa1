"""The base's weights stay in their files until an engine places them, one tensor at a time.

transformers maps a checkpoint into memory, and copies only what it casts or converts. With those
two put off, every rank can have the whole model at hand without holding it.
"""

import ctypes
import mmap
from bisect import bisect
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor, nn

from launcher.compat.transformers import Convert, Sources, converting_with, reading_with


@dataclass
class Weights:
    dtype: torch.dtype
    """Of the frozen parameters, unless the architecture wants some in float32."""
    dtypes: dict[Tensor, torch.dtype] = field(default_factory=dict)
    fusions: dict[Tensor, Callable[[], Tensor]] = field(default_factory=dict)
    """For each placeholder, what stacks the experts that it stands for."""

    def value(self, parameter: Tensor) -> Tensor:
        return self.fusions[parameter]() if parameter in self.fusions else parameter.data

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
        stored = self.value(parameter)
        self.fusions.pop(parameter, None)
        dtype = self.dtypes.pop(parameter, self.dtype)
        if stored.is_floating_point():
            dtype = torch.float32 if parameter.requires_grad else dtype
            if share is None:
                parameter.data = stored.to(device, dtype, copy=copy)
            else:
                parameter.data = torch.empty(stored.shape, dtype=dtype, device=device)
                parameter.data.view(-1)[share] = stored.reshape(-1)[share]
            if parameter.data_ptr() != stored.data_ptr():
                unmap(stored)


def load_lazily(load: Callable[[], nn.Module], dtype: torch.dtype) -> tuple[nn.Module, Weights]:
    """Run a `from_pretrained`, and return its model with what remains to be done to it."""
    dtypes: dict[int, torch.dtype] = {}
    fusions: dict[int, Callable[[], Tensor]] = {}
    with _casts_put_off(dtypes), _fusions_put_off(dtypes, fusions):
        model = load()
    weights = Weights(dtype)
    for tensor in chain(model.parameters(), model.buffers()):
        if tensor.data_ptr() in dtypes:
            weights.dtypes[tensor] = dtypes[tensor.data_ptr()]
        if tensor.data_ptr() in fusions:
            weights.fusions[tensor] = fusions[tensor.data_ptr()]
    for buffer in model.buffers():
        if buffer in weights.dtypes:
            weights.place(buffer, "cpu")
    return model, weights


def _casts_put_off(dtypes: dict[int, torch.dtype]) -> AbstractContextManager[None]:
    def view(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
        if dtype is None or not (dtype.is_floating_point and tensor.is_floating_point()):
            return tensor.to(dtype)
        dtypes[tensor.data_ptr()] = dtype
        return tensor

    return reading_with(view)


def _fusions_put_off(
    dtypes: dict[int, torch.dtype], fusions: dict[int, Callable[[], Tensor]]
) -> AbstractContextManager[None]:
    def put_off(sources: Sources, convert: Convert) -> dict[str, Tensor]:
        parts = list(chain(*sources.values()))

        def fuse(target: str) -> Tensor:
            fused = convert(sources)[target]
            for part in parts:
                unmap(part)
            return fused

        if len(parts) > len(sources):  # Many tensors of one pattern: a layer's experts.
            shapes = {key: [one.to("meta") for one in tensors] for key, tensors in sources.items()}
            results = convert(shapes)
            for target, shape in results.items():
                results[target] = placeholder(shape, shape.dtype)
                fusions[results[target].data_ptr()] = partial(fuse, target)
        else:
            results = convert(sources)
        if dtype := dtypes.get(parts[0].data_ptr()):
            dtypes.update({result.data_ptr(): dtype for result in results.values()})
        return results

    return converting_with(put_off)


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
