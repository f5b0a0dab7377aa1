"""A look at a model's tensors on disk, of which only the parts that are used are read."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open

from launcher.artifacts import quantization
from launcher.artifacts.files import weight_files, whole_weights
from launcher.models.dequantizing import QuantizedTensor
from launcher.models.weights import State

_MOST_TENSORS, _VALUES = 1024, 256


def tensors(folder: Path) -> Iterator[tuple[str, list[int], Any]]:
    """Each one's key and shape, and something to take rows of. Quantized ones are dequantized."""
    if found := quantization.layout(folder):
        yield from ((key, list(one.shape), one) for key, one in state(folder, found).items())
        return
    for path in (folder / name for name in whole_weights(folder, adapter=False)):
        if path.suffix == ".safetensors":
            file = safe_open(path, "pt")
            for key in file.keys():  # noqa: SIM118
                tensor = file.get_slice(key)
                yield key, tensor.get_shape(), tensor
        else:
            with path.open("rb") as raw:
                is_archive = raw.read(2) == b"PK"
            stored = torch.load(path, "cpu", weights_only=True, mmap=is_archive)
            yield from ((key, list(tensor.shape), tensor) for key, tensor in stored.items())


def state(folder: Path, found: quantization.Layout, transposed: Collection[str] = ()) -> State:
    """A quantized checkpoint, mapped into memory, under the keys of an unquantized one."""
    files = [safe_open(path, "pt") for path in weight_files(folder)]
    mapped = {key: file.get_slice(key)[...] for file in files for key in file.keys()}  # noqa: SIM118

    def read(key: str, rows: slice) -> torch.Tensor:
        return mapped[key][rows] if mapped[key].ndim else mapped[key]

    encoded = {
        key: QuantizedTensor(one, read, key in transposed) for key, one in found.quantized.items()
    }
    return {**{key: mapped[key] for key in found.plain}, **encoded}


def signature(folder: Path) -> str | None:
    """Tells a model from its fine-tuned twins, but not from a copy in other shards or in bfloat16.

    Nothing if its weights are not there, or are quantized.
    """
    with suppress(OSError, ValueError, RuntimeError, SafetensorError):
        if quantization.stored_as(folder):
            return None
        matrices = {
            layer[0]: tensor
            for key, shape, tensor in tensors(folder)
            if len(shape) == 2 and (layer := re.search(r"\.\d+\..*", key))
        }
        keys = sorted(matrices)[:: len(matrices) // _MOST_TENSORS + 1]
        starts = [matrices[key][:1, :_VALUES].flatten() for key in keys]
        if starts and all(one.is_floating_point() and one.itemsize > 1 for one in starts):
            values = torch.cat([one.bfloat16() for one in starts]).view(torch.int16)
            return xxhash.xxh3_128_hexdigest(values.numpy().tobytes())
    return None
