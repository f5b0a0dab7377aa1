"""Products of rows that are sorted by expert, each with its own expert's weights and LoRA factors.

No tensor of the weights' size is made, in either pass. The backward pass gets the parameters
themselves and not views of them, so an engine can free what it has gathered in between.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from launcher.compat.peft import ExpertFactors
from launcher.compat.torch import has_grouped_mm

_ALIGNMENT = 16
"""grouped_mm wants every row to begin at a multiple of so many bytes."""


class Projection(NamedTuple):
    weight: Tensor
    transposed: bool
    """Whether the weight is (experts, inputs, outputs)."""
    lora: ExpertFactors | None


def project(
    projection: Projection, ends: Tensor | None, make_rows: Callable[..., Tensor], *sources: Tensor
) -> Tensor:
    """Project `make_rows(*sources)`, which is not kept but made again in the backward pass.

    `ends` has where each expert's rows end. Without it, all experts have equally many.
    """
    weight, transposed, lora = projection
    a, b, arrange = None, None, None
    if lora:
        a, b = lora.a, lora.b
        arrange = partial(_factors, lora.scale, lora.swapped == transposed, len(weight))
    outputs: Tensor = _Project.apply(make_rows, arrange, transposed, ends, weight, a, b, *sources)
    return outputs


def spread(tokens: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
    """A token's row for each of its experts. `order` sorts the (tokens, top k) choices."""
    rows: Tensor = _Move.apply(_spread, _collect, tokens, order, inverse)
    return rows


def collect(rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
    """The sum of each token's rows. `inverse` has their places, as (tokens, top k)."""
    tokens: Tensor = _Move.apply(_collect, _spread, rows, order, inverse)
    return tokens


def _spread(tokens: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
    return tokens.index_select(0, order // inverse.shape[1])


def _collect(rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
    return rows.index_select(0, inverse.flatten()).unflatten(0, inverse.shape).sum(1)


class _Move(torch.autograd.Function):
    """Each of the two is the other's gradient. Autograd's would add atomically, in any order."""

    @staticmethod
    def forward(ctx: Any, there: Any, back: Any, values: Tensor, *places: Tensor) -> Tensor:
        ctx.back = back
        ctx.save_for_backward(*places)
        with torch.autocast(values.device.type, enabled=False):
            moved: Tensor = there(values, *places)
        return moved

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, ctx.back(grads[0], *ctx.saved_tensors), None, None


def _factors(
    scale: float, b_first: bool, experts: int, a: Tensor, b: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """PEFT's A and B as (experts, rank, inputs) and (experts, rank, outputs), with the scale.

    The rank is padded with zeros, for grouped_mm.
    """
    a = (a * scale).to(dtype).unflatten(0, (experts, -1))
    b = b.to(dtype).T.contiguous().unflatten(0, (-1, experts)).transpose(0, 1)
    if spare := -a.shape[1] % (_ALIGNMENT // dtype.itemsize):
        a, b = (functional.pad(one, (0, 0, 0, spare)) for one in (a, b))
    a, b = a.contiguous(), b.contiguous()
    return (b, a) if b_first else (a, b)


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, make_rows: Any, arrange: Any, transposed: bool, *tensors: Any) -> Tensor:
        ends, weight, a, b, *sources = tensors
        ctx.make_rows, ctx.arrange, ctx.transposed = make_rows, arrange, transposed
        low_rank = None
        with torch.autocast(weight.device.type, enabled=False):
            rows = make_rows(*sources).to(weight.dtype).contiguous()
            outputs = _times(rows, weight if transposed else weight.mT, ends)
            if arrange:
                first, second = arrange(a, b, weight.dtype)
                low_rank = _times(rows, first.mT, ends)
                outputs += _times(low_rank, second, ends)
        ctx.save_for_backward(low_rank, *tensors)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        low_rank, ends, weight, *inputs = ctx.saved_tensors
        needed, grad = ctx.needs_input_grad[-len(inputs) :], grads[0].contiguous()
        inputs = [
            one.detach().requires_grad_(need) if one is not None else None
            for one, need in zip(inputs, needed, strict=True)
        ]
        a, b, *sources = inputs
        made: list[tuple[Tensor, Tensor]] = []  # What is made again here, each with its gradient.
        with torch.autocast(weight.device.type, enabled=False):
            with torch.enable_grad():
                rows = ctx.make_rows(*sources).to(weight.dtype).contiguous()
                first, second = ctx.arrange(a, b, weight.dtype) if ctx.arrange else (None, None)
            if first is not None and second is not None:
                of_low_rank = _times(grad, second.mT, ends)
                if first.requires_grad:
                    made.append((first, _outer(of_low_rank, rows, ends, len(weight))))
                if second.requires_grad:
                    made.append((second, _outer(low_rank, grad, ends, len(weight))))
            if rows.requires_grad:
                of_rows = _times(grad, weight.mT if ctx.transposed else weight, ends)
                if first is not None:
                    of_rows += _times(of_low_rank, first, ends)
                made.append((rows, of_rows))
            leaves = [one for one, need in zip(inputs, needed, strict=True) if need]
            outputs, directions = zip(*made, strict=True)
            found = iter(torch.autograd.grad(outputs, leaves, directions))
        return tuple(next(found) if need else None for need in ctx.needs_input_grad)


def _times(rows: Tensor, matrices: Tensor, ends: Tensor | None) -> Tensor:
    """(rows, inputs) and (experts, inputs, outputs) give (rows, outputs)."""
    if ends is None:
        outputs = rows.new_empty(len(rows), matrices.shape[2])
        shape = len(matrices), len(rows) // len(matrices)
        torch.bmm(rows.unflatten(0, shape), matrices, out=outputs.unflatten(0, shape))
        return outputs
    if _has_grouped_mm(rows, matrices):
        return functional.grouped_mm(rows, matrices, offs=ends)
    outputs = rows.new_empty(len(rows), matrices.shape[2])
    for matrix, own in zip(matrices, _ranges(ends), strict=True):
        torch.mm(rows[own], matrix, out=outputs[own])
    return outputs


def _outer(left: Tensor, right: Tensor, ends: Tensor | None, experts: int) -> Tensor:
    """For each expert, `left.T @ right` over its own rows. That is zero if it has none."""
    if ends is None:
        return left.unflatten(0, (experts, -1)).mT @ right.unflatten(0, (experts, -1))
    if _has_grouped_mm(left, right):
        idle = ends.diff(prepend=ends.new_zeros(1)) == 0  # A kernel need not write to those.
        return functional.grouped_mm(left.T, right, offs=ends).masked_fill_(idle[:, None, None], 0)
    return torch.stack([left[own].T @ right[own] for own in _ranges(ends)])


def _ranges(ends: Tensor) -> list[slice]:
    """The host waits for the device here."""
    return [slice(*edges) for edges in pairwise([0, *ends.tolist()])]


def _has_grouped_mm(rows: Tensor, other: Tensor) -> bool:
    if not has_grouped_mm():
        return False
    if rows.is_cuda and torch.cuda.get_device_capability(rows.device) < (8, 0):
        return False
    widths = rows.shape[1], other.shape[-1]
    dense = other.is_contiguous() or other.mT.is_contiguous()
    return dense and not any(width * rows.itemsize % _ALIGNMENT for width in widths)
