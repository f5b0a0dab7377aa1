"""The values of weights that are stored quantized, some rows at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from launcher.artifacts.quantization import KEYS, Quantized

Read = Callable[[str, slice], Tensor]
"""From a stored key to some rows of that tensor. A scalar comes whole."""

_ALL = slice(None)
_AT_ONCE = 2**22
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)


@dataclass(frozen=True, eq=False)
class QuantizedTensor:
    """A weight of which nothing is read until it is sliced."""

    stored: Quantized
    read: Read
    transposed: bool = False
    """Whether the model holds it the other way round than bitsandbytes does."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape[::-1] if self.transposed else self.stored.shape

    def part(self, role: str, rows: slice = _ALL) -> Tensor:
        return self.read(self.stored.parts[role], rows)

    def __getitem__(self, rows: slice) -> Tensor:
        """In float32."""
        decode = _DECODERS[self.stored.encoding]
        if self.transposed:
            return decode(self, slice(0, self.stored.shape[0])).T[rows].contiguous()
        start, stop, _ = rows.indices(self.shape[0])
        return decode(self, slice(start, max(start, stop)))

    def whole(self, dtype: torch.dtype) -> Tensor:
        """Without a float32 copy of all of it."""
        values = torch.empty(self.shape, dtype=dtype)
        step = max(1, _AT_ONCE // math.prod(self.shape[1:]))
        for start in range(0, len(values), step):
            values[start : start + step] = self[start : start + step]
        return values


def transposed_keys(model: nn.Module, stored: dict[str, Quantized]) -> set[str]:
    """Those of the weights that bitsandbytes took from GPT-2's kind of layer."""
    from transformers.pytorch_utils import Conv1D

    layers = (name for name, module in model.named_modules() if isinstance(module, Conv1D))
    endings = tuple({f".{name.rpartition('.')[2]}.weight" for name in layers})
    theirs = (key for key, one in stored.items() if one.encoding in ("4bit", "int8"))
    return {key for key in theirs if key.endswith(endings)}


def forget_quantization(config: Any) -> None:
    """transformers would otherwise expect the stored tensors in place of the dequantized ones."""
    for part in (config, *(getattr(config, name, None) for name in config.sub_configs)):
        for key in KEYS if part is not None else ():
            vars(part).pop(key, None)


def _scaled(weight: QuantizedTensor, rows: slice) -> Tensor:
    codes, (height, width) = weight.part("codes", rows), weight.stored.block
    values = codes.float() if codes.is_floating_point() else _fp4(codes)
    *experts, all_rows, columns = weight.stored.shape
    grid = -(-all_rows // height), -(-columns // width)
    scales = weight.part("scales")
    if scales.numel() == 1:
        return values * _factors(scales).reshape(())
    scales = scales.reshape(*experts, *grid)
    if experts:
        by_row = _factors(scales[rows]).repeat_interleave(height, -2)[..., :all_rows, :]
    else:
        first = rows.start // height
        near = _factors(scales[first : -(-rows.stop // height)])
        by_row = near[torch.arange(rows.start, rows.stop) // height - first]
    return values * by_row.repeat_interleave(width, -1)[..., :columns]


def _mxfp4(weight: QuantizedTensor, rows: slice) -> Tensor:
    values = _fp4(weight.part("codes", rows)) * _factors(weight.part("scales", rows))[..., None]
    return values.flatten(-2).transpose(1, 2).contiguous()


def _fp4(pairs: Tensor) -> Tensor:
    """Each byte holds two values, the first in its low half."""
    table = torch.tensor(_E2M1)
    return _unpacked(pairs, torch.cartesian_prod(table, table).flip(1))


def _unpacked(pairs: Tensor, values_of_bytes: Tensor) -> Tensor:
    return nn.functional.embedding(pairs.view(torch.uint8).int(), values_of_bytes).flatten(-2)


def _factors(scales: Tensor) -> Tensor:
    """Bytes are ue8m0: the exponent of a power of two."""
    return (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()


def _int8(weight: QuantizedTensor, rows: slice) -> Tensor:
    return weight.part("codes", rows) * (weight.part("scales", rows).float()[:, None] / 127)


def _four_bit(weight: QuantizedTensor, rows: slice) -> Tensor:
    """Its blocks run through the flattened tensor, and their scales may be quantized in turn."""
    state, columns = weight.stored.state, weight.stored.shape[1]
    start, stop, size = rows.start * columns, rows.stop * columns, state["blocksize"]
    blocks = slice(start // size, -(-stop // size))
    scales = weight.part("scales", blocks)
    if "nested_offset" in state:
        groups = torch.arange(blocks.start, blocks.stop) // state["nested_blocksize"]
        scales = weight.part("nested_quant_map")[scales.int()]
        scales = scales * weight.part("nested_absmax")[groups] + state["nested_offset"]
    # The bytes may be stored as wider numbers.
    each = size // 2 // weight.part("codes", slice(0, 0)).itemsize
    pairs = weight.part("codes", slice(blocks.start * each, blocks.stop * each)).flatten()
    table = weight.part("quant_map").float()
    values = _unpacked(pairs, torch.cartesian_prod(table, table))
    values *= scales.float().repeat_interleave(size)[: len(values)]
    return values[start % size :][: stop - start].view(-1, columns)


_DECODERS = {"scaled": _scaled, "mxfp4": _mxfp4, "int8": _int8, "4bit": _four_bit}
