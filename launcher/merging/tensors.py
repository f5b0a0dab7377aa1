"""Tensors in files, read and written by rows. Nothing is mapped, so nothing stays resident."""

import ctypes
import errno
import json
import math
import os
import pickle
import shutil
import zipfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import torch

from launcher.artifacts import quantization
from launcher.artifacts.files import MODEL_FILES, read_settings, weight_files
from launcher.artifacts.header import entries
from launcher.compat.torch import file_offset, load_without_values
from launcher.config.fields import format_size
from launcher.config.merge import MergeConfig
from launcher.errors import InputError, RunError
from launcher.models.dequantizing import QuantizedTensor

BLOCK = 2**19
"""Elements worked on at once: with more they leave the cache, with fewer Python's share grows."""
ALL = slice(None)
Use = Literal["file", "base", "merged", "error"]
_LIBC = ctypes.CDLL(None)
_SYNC_FILE_RANGE_WRITE = 2
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
}


class Spec(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Buffers:
    """The memory that one thread uses for block after block, and which so stays in its cache.

    New tensors for each block make a merge's arithmetic take twice as long.
    """

    def __init__(self, size: int = BLOCK) -> None:
        """A tensor of more than `size` elements gets new memory."""
        self._size = size
        self._memory: dict[tuple[Use, torch.dtype], torch.Tensor] = {}
        self._views: dict[tuple[Use, torch.dtype, tuple[int, ...]], torch.Tensor] = {}

    def get(
        self, use: Use, shape: tuple[int, ...], dtype: torch.dtype = torch.float32
    ) -> torch.Tensor:
        """It shares its memory with all that was given before for this use and dtype."""
        if (view := self._views.get((use, dtype, shape))) is None:
            if (size := math.prod(shape)) > self._size:
                return torch.empty(shape, dtype=dtype)
            if (use, dtype) not in self._memory:
                self._memory[use, dtype] = torch.empty(self._size, dtype=dtype)
            view = self._views[use, dtype, shape] = self._memory[use, dtype][:size].view(shape)
        return view

    def cast(self, use: Use, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return tensor if tensor.dtype == dtype else self.get(use, tensor.shape, dtype).copy_(tensor)


ANEW = Buffers(0)
"""For tensors that the caller may keep."""


@dataclass(frozen=True, eq=False)
class Stored:
    dtype: torch.dtype
    shape: tuple[int, ...]
    place: tuple[Path, int] | torch.Tensor | QuantizedTensor
    """A file and an offset; or the values, where they do not lie in a file in order."""

    def read(self, rows: slice = ALL, buffers: Buffers = ANEW) -> torch.Tensor:
        """A quantized tensor comes in float32, so that it is rounded only once."""
        if isinstance(self.place, QuantizedTensor):
            return self.place[rows]
        if isinstance(self.place, torch.Tensor):
            return cut(self.place, rows).clone(memory_format=torch.contiguous_format)
        path, offset = self.place
        start, stop, _ = rows.indices(self.shape[0] if self.shape else 1)
        shape = (stop - start, *self.shape[1:]) if self.shape else ()
        tensor = buffers.get("file", shape, self.dtype)
        offset += start * Spec(self.dtype, self.shape[1:]).bytes
        file = os.open(path, os.O_RDONLY)
        try:
            _transfer(os.preadv, path, file, tensor, offset)
        finally:
            os.close(file)
        return tensor

    def write(self, start: int, tensor: torch.Tensor) -> None:
        """Fill the rows from `start` on."""
        assert isinstance(self.place, tuple) and tensor.dtype == self.dtype
        path, offset = self.place
        offset += start * Spec(self.dtype, self.shape[1:]).bytes
        file = os.open(path, os.O_WRONLY)
        try:
            _transfer(os.pwritev, path, file, tensor, offset)
            # Sets the disk to work now, which would otherwise all be waited for at the end.
            # posix_fadvise would too, but also drops pages that are about to be read back.
            span = ctypes.c_int64(offset), ctypes.c_int64(tensor.nbytes)
            _LIBC.sync_file_range(file, *span, _SYNC_FILE_RANGE_WRITE)
        finally:
            os.close(file)


def _transfer(
    move: Callable[..., int], path: Path, file: int, tensor: torch.Tensor, offset: int
) -> None:
    """A file object makes more system calls, and each passes the GIL to another thread."""
    rest = raw(tensor)
    while rest:
        if not (done := move(file, [rest], offset)):
            raise RunError(f"{path} was cut short while it was in use.")
        rest, offset = rest[done:], offset + done


def raw(tensor: torch.Tensor) -> memoryview:
    return tensor.reshape(-1).view(torch.uint8).numpy().data


def cut(tensor: torch.Tensor, rows: slice) -> torch.Tensor:
    return tensor[rows] if tensor.ndim and rows != slice(0, len(tensor)) else tensor


def blocks(shape: tuple[int, ...]) -> list[slice]:
    rows = shape[0] if shape else 1
    step = max(1, BLOCK // max(1, math.prod(shape[1:])))
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]


def open_weights(files: Iterable[Path]) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
    for path in files:
        tensors |= _open_safetensors(path) if path.suffix == ".safetensors" else _open_bin(path)
    return tensors


def open_base(folder: Path) -> dict[str, Stored]:
    """A model's tensors. Quantized ones appear as they would in a plain checkpoint."""
    found, files = quantization.layout(folder), open_weights(weight_files(folder))
    if not found:
        return files
    settings = read_settings(folder)
    stated = str(settings.get("dtype") or settings.get("torch_dtype"))
    theirs = quantization.stored_as(folder) in quantization.BITSANDBYTES
    kept = ("float16", "float32") if theirs else ("float16",)
    dtype = getattr(torch, stated if stated in kept else "bfloat16")

    def read(key: str, rows: slice) -> torch.Tensor:
        return files[key].read(rows)

    return {key: files[key] for key in found.plain} | {
        key: Stored(dtype, one.shape, QuantizedTensor(one, read))
        for key, one in found.quantized.items()
    }


def _open_safetensors(path: Path) -> dict[str, Stored]:
    header = entries(path)
    if odd := {entry.dtype for entry in header.values()} - _DTYPES.keys():
        raise InputError(f"{path} holds {min(odd)} tensors. These cannot be read.")
    return {key: Stored(_DTYPES[e.dtype], e.shape, (path, e.offset)) for key, e in header.items()}


def _open_bin(path: Path) -> dict[str, Stored]:
    # Files from before torch 1.6 are no archives, and can only be loaded whole.
    in_place = zipfile.is_zipfile(path)
    try:
        if in_place:
            state = load_without_values(path)
        else:
            state = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} is damaged, or holds Python objects besides tensors, which are never loaded "
            "because they could run code. Save a plain state dict, or safetensors."
        ) from None
    except (RuntimeError, EOFError, OSError, ValueError, IndexError, KeyError):
        raise InputError(f"{path} is cut short or damaged. Copy or download it again.") from None
    if not isinstance(state, dict) or not all(map(torch.is_tensor, state.values())):
        raise InputError(f"{path} is not a state dict: it holds more than named tensors.")
    if in_place and not all(tensor.is_contiguous() for tensor in state.values()):
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=True)

    def place(tensor: torch.Tensor) -> tuple[Path, int] | torch.Tensor:
        return (path, file_offset(tensor)) if tensor.is_meta else tensor.detach()

    return {key: Stored(t.dtype, tuple(t.shape), place(t)) for key, t in state.items()}


def create_weights(
    folder: Path, layout: dict[str, Spec], options: MergeConfig
) -> dict[str, Stored]:
    """Lay out the files with room for every tensor, to be filled in any order."""
    total = sum(spec.bytes for spec in layout.values())
    if total > (free := shutil.disk_usage(folder).free):
        raise OSError(
            errno.ENOSPC, f"it needs {format_size(total)}, and {format_size(free)} is free"
        )
    shards: list[dict[str, Spec]] = []
    room = -1
    for key, spec in layout.items():
        if spec.bytes > room:
            shards.append({})
            room = options.max_shard_size
        shards[-1][key] = spec
        room -= spec.bytes
    single = folder / MODEL_FILES[options.format]
    files = [single]
    if len(shards) > 1:
        files = [
            single.with_stem(f"{single.stem}-{n + 1:05}-of-{len(shards):05}")
            for n in range(len(shards))
        ]
        weight_map = {
            key: file.name for file, shard in zip(files, shards, strict=True) for key in shard
        }
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        Path(f"{single}.index.json").write_text(json.dumps(index, indent=2) + "\n", "utf-8")
    for file, shard in zip(files, shards, strict=True):
        (_create_bin if options.format == "bin" else _create_safetensors)(file, shard)
    return open_weights(files)


def _create_safetensors(path: Path, layout: dict[str, Spec]) -> None:
    names = {dtype: name for name, dtype in _DTYPES.items()}
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    # Widest first, which keeps every tensor aligned for readers that map the file.
    for key, spec in sorted(layout.items(), key=lambda item: -item[1].dtype.itemsize):
        span = [end, end := end + spec.bytes]
        header[key] = {"dtype": names[spec.dtype], "shape": spec.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)


def _create_bin(path: Path, layout: dict[str, Spec]) -> None:
    # These are never touched, so they take no memory.
    empty = {key: torch.empty(spec.shape, dtype=spec.dtype) for key, spec in layout.items()}
    try:
        with torch.serialization.skip_data():
            torch.save(empty, path)
    except RuntimeError as error:
        raise OSError(errno.ENOSPC, "torch could not write the file") from error
