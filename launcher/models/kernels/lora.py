"""Linears with a plain LoRA, with a backward pass of their own that copies and keeps less.

The adapter's product is written first, and the base's is added into it. That one is bound by
arithmetic, so the sum takes no pass over memory of its own. Linears that are given the same input
read it once for all their adapters, and add their gradients for it in the same way.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, pairwise
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from launcher.compat.peft import Operands, lora_linear, plain_operands
from launcher.compat.torch import has_hooks
from launcher.models.dropout import Mask, TokenDropout, kept
from launcher.models.kernels.compiler import compiled
from launcher.models.kernels.kernel import Kernel, runs_its_class
from launcher.models.trial import agree, isolated

WIDTH, INNER = 8, 12
"""Of the linears that stand in for a model's."""


def small_lora(inputs: int, outputs: int) -> nn.Module:
    base = nn.Linear(inputs, outputs, dtype=torch.float32).requires_grad_(False)
    return lora_linear(base, rank=4, alpha=6)


def is_fused_lora(module: nn.Module) -> bool:
    return (
        runs_its_class(module)
        and known_operands(module) is not None
        and _lora_agrees(lora.Linear.forward)
    )


@cache
@isolated()
def _lora_agrees(forward: object) -> bool:
    """One trial serves all layers, for as long as their class has this `forward`."""
    return agree(_lora, small_lora(WIDTH, INNER), (WIDTH,), torch.float32)


def known_operands(module: nn.Module) -> Operands | None:
    """Its weights need not have been placed."""
    operands = plain_operands(module)
    return operands if operands and type(operands.dropout) in (nn.Identity, TokenDropout) else None


def operands_of(module: nn.Module) -> Operands | None:
    """For a call that is made now."""
    if (operands := known_operands(module)) is None:
        return None
    if operands.quant_state is None and operands.weight.dtype != operands.dtype:
        return None
    # Some architectures keep a layer in float32, which autocast then casts for each product.
    device = operands.weight.device.type
    cast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) != operands.dtype
    return None if cast else operands


def bypassed(module: nn.Module) -> Operands | None:
    """If another kernel need not call it. A hook is how PEFT passes it `adapter_names`."""
    plain = runs_its_class(module) and not has_hooks(module) and _lora_agrees(lora.Linear.forward)
    return operands_of(module) if plain else None


def _lora(module: Any, inputs: Tensor) -> Tensor | None:
    operands = operands_of(module)
    return None if operands is None else project([operands], inputs)[0]


def go_together(linears: Sequence[Operands]) -> bool:
    """Whether `project` can take them all at once."""
    return len({(one.dtype, one.scale, _dropping(one)) for one in linears}) == 1


def _dropping(linear: Operands) -> object:
    dropout = linear.dropout
    return isinstance(dropout, TokenDropout) and (dropout.p, dropout.by_token, dropout.training)


def _rate(linear: Operands) -> float:
    dropout = linear.dropout
    return dropout.p if isinstance(dropout, TokenDropout) and dropout.training else 0.0


def project(linears: Sequence[Operands], inputs: Tensor) -> list[Tensor]:
    """The output of each linear for the same input."""
    rows = as_rows(inputs).to(linears[0].dtype)
    outputs = _Lora.apply(Products.of(linears, inputs), rows, *tensors_of(linears))
    return [shaped(own, linear, inputs) for own, linear in zip(outputs, linears, strict=True)]


def as_rows(inputs: Tensor) -> Tensor:
    return inputs.reshape(-1, inputs.shape[-1])


def shaped(outputs: Tensor, linear: Operands, inputs: Tensor) -> Tensor:
    """As the module gives them. A 4-bit layer goes back to its input's dtype."""
    outputs = outputs.view(*inputs.shape[:-1], outputs.shape[1])
    return outputs if linear.quant_state is None else outputs.to(inputs.dtype)


def tensors_of(linears: Sequence[Operands]) -> list[Tensor | None]:
    """As `Products.forward` takes them: all A, all B, the weights, and the biases."""
    return [getattr(one, name) for name in ("a", "b", "weight", "bias") for one in linears]


@dataclass(frozen=True)
class Products:
    """The matrix products of some linears on one input. It holds nothing of any size."""

    width: int
    ranks: list[slice]
    """Each one's part of the low-rank activations, which lie side by side."""
    sizes: list[int]
    """Of all A together, and of each B."""
    scale: float
    """With dropout's."""
    masks: list[Mask]
    quant_states: list[Any]
    trained: torch.dtype

    @classmethod
    def of(cls, linears: Sequence[Operands], inputs: Tensor) -> "Products":
        first, rate = linears[0], _rate(linears[0])
        edges = list(accumulate((len(one.a) for one in linears), initial=0))
        width = first.a.shape[1]
        shape = (*inputs.shape[:-1], width)
        return cls(
            width=width,
            ranks=[slice(*pair) for pair in pairwise(edges)],
            sizes=[edges[-1] * width, *(one.b.numel() for one in linears)],
            scale=first.scale / (1 - rate),
            masks=[one.dropout.mask(shape, inputs.device) for one in linears if rate],
            quant_states=[one.quant_state for one in linears],
            trained=first.a.dtype,
        )

    def forward(
        self, rows: Tensor, dropped: Sequence[Tensor], tensors: Sequence[Any]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The outputs, and what `Backward` needs. With masks, each has its `dropped` rows."""
        count = len(self.ranks)
        weights, biases = tensors[2 * count : 3 * count], tensors[3 * count :]
        # One cast serves all factors, and both passes.
        factors = torch.cat([one.reshape(-1) for one in tensors[: 2 * count]]).to(rows.dtype)
        a, all_b = self.parts(factors)
        low_rank = rows.new_empty(len(rows), len(a))
        for own, part in self.inputs(rows, dropped):
            low_rank[:, part].addmm_(own, a[part].T, beta=0, alpha=self.scale)
        outputs = []
        for number, (part, b, bias) in enumerate(zip(self.ranks, all_b, biases, strict=True)):
            own = low_rank[:, part]
            own = own @ b.T if bias is None else torch.addmm(bias.to(rows.dtype), own, b.T)
            outputs.append(own.addmm_(rows, self.dense(weights, number, rows.dtype).T))
        return outputs, [low_rank, factors, *weights]

    def parts(self, flat: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Of the factors or of their gradients: all A as one matrix, and each B."""
        a, *all_b = flat.split_with_sizes(self.sizes)
        pairs = zip(all_b, self.ranks, strict=True)
        return a.view(-1, self.width), [b.view(-1, part.stop - part.start) for b, part in pairs]

    def inputs(self, rows: Tensor, dropped: Sequence[Tensor]) -> list[tuple[Tensor, slice]]:
        """What each part of A is multiplied with."""
        return list(zip(dropped, self.ranks, strict=True)) if dropped else [(rows, slice(None))]

    def dense(self, weights: Sequence[Tensor], number: int, dtype: torch.dtype) -> Tensor:
        """A 4-bit weight is unpacked for one product, and never kept."""
        if (state := self.quant_states[number]) is None:
            return weights[number]
        from bitsandbytes.functional import dequantize_4bit

        unpacked: Tensor = dequantize_4bit(weights[number].view(-1, 1), state)
        return unpacked.to(dtype)


class Backward:
    """The backward pass of `Products`, in steps between which the caller makes the masks again."""

    def __init__(
        self, products: Products, saved: Sequence[Tensor], grads: Sequence[Tensor]
    ) -> None:
        self.products, self.grads = products, grads
        low_rank, factors, *self.weights = saved
        self.of_factors, self.of_low_rank = torch.empty_like(factors), torch.empty_like(low_rank)
        self.a, all_b = products.parts(factors)
        self.of_a, all_of_b = products.parts(self.of_factors)
        for grad, part, b, of_b in zip(grads, products.ranks, all_b, all_of_b, strict=True):
            self.of_low_rank[:, part].addmm_(grad, b, beta=0, alpha=products.scale)
            torch.mm(grad.T, low_rank[:, part], out=of_b)

    def through_adapters(self, part: slice = slice(None)) -> Tensor:
        """The input's gradient, before any mask."""
        return self.of_low_rank[:, part] @ self.a[part]

    def through_bases(self, total: Tensor | None = None) -> Tensor:
        """The input's gradient, added into `total`."""
        for number, grad in enumerate(self.grads):
            weight = self.products.dense(self.weights, number, grad.dtype)
            total = grad @ weight if total is None else total.addmm_(grad, weight)
        assert total is not None
        return total

    def of_tensors(self, rows: Tensor, dropped: Sequence[Tensor]) -> list[Tensor | None]:
        """The gradients of `tensors_of`."""
        products = self.products
        for own, part in products.inputs(rows, dropped):
            torch.mm(self.of_low_rank[:, part].T, own, out=self.of_a[part])
        of_a, all_of_b = products.parts(self.of_factors.to(products.trained))
        return [*(of_a[part] for part in products.ranks), *all_of_b, *[None] * 2 * len(all_of_b)]


@compiled
def _drop(rows: Tensor, keys: Tensor, p: float, *columns: Tensor) -> tuple[Tensor, ...]:
    return tuple(kept(keys, own, p, rows.dtype).mul_(rows) for own in columns)


@compiled
def _drop_both_ways(rows: Tensor, keys: Tensor, p: float, *pairs: Tensor) -> tuple[Tensor, ...]:
    """From each mask's columns, and then a gradient for each: their masked sum, and as `_drop`."""
    count = len(pairs) // 2
    masks = [kept(keys, own, p, rows.dtype) for own in pairs[:count]]
    total = masks[0] * pairs[count]
    for number in range(1, count):
        total.addcmul_(masks[number], pairs[count + number])
    return total, *(mask.mul_(rows) for mask in masks)


class _Lora(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, products: Products, rows: Tensor, *tensors: Any) -> tuple[Tensor, ...]:
        dropped = _drop(rows, *_arguments(products.masks)) if products.masks else ()
        outputs, saved = products.forward(rows, dropped, tensors)
        ctx.products = products
        ctx.save_for_backward(rows, *saved)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (rows, *saved), products = ctx.saved_tensors, ctx.products
        backward = Backward(products, saved, grads)
        wanted = ctx.needs_input_grad[1]
        total: Tensor | None = None
        dropped: Sequence[Tensor] = ()
        if products.masks:
            total, *dropped = _drop_both_ways(
                rows, *_arguments(products.masks), *map(backward.through_adapters, products.ranks)
            )
        elif wanted:
            total = backward.through_adapters()
        of_tensors = backward.of_tensors(rows, dropped)
        return None, backward.through_bases(total) if wanted else None, *of_tensors


def _arguments(masks: Sequence[Mask]) -> tuple[Any, ...]:
    return masks[0].rows, masks[0].p, *(mask.columns for mask in masks)


LORA = Kernel("lora", is_fused_lora, _lora)
