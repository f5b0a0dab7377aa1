"""A linear with a plain LoRA, with a backward pass of its own that copies and keeps less."""

from functools import cache
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn import functional

from launcher.compat.peft import Operands, lora_linear, plain_operands
from launcher.models.kernels.kernel import Kernel, runs_its_class
from launcher.models.trial import agree, isolated

WIDTH, INNER = 8, 12
"""Of the linears that stand in for a model's."""


def small_lora(inputs: int, outputs: int, dtype: torch.dtype) -> nn.Module:
    base = nn.Linear(inputs, outputs, dtype=dtype).requires_grad_(False)
    return lora_linear(base, rank=4, alpha=6)


def is_fused_lora(module: nn.Module) -> bool:
    return (
        type(module) is lora.Linear
        and runs_its_class(module)
        and plain_operands(module) is not None
        and _lora_agrees(lora.Linear.forward)
    )


@cache
@isolated()
def _lora_agrees(forward: object) -> bool:
    """One trial serves all layers, for as long as their class has this `forward`."""
    return agree(_lora, small_lora(WIDTH, INNER, torch.float32), (WIDTH,), torch.float32)


def operands_of(module: Any) -> Operands | None:
    if type(module) is not lora.Linear or (operands := plain_operands(module)) is None:
        return None
    # Some architectures keep a layer in float32, which autocast then casts for each product.
    device, dtype = operands[0].device.type, operands[0].dtype
    cast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) != dtype
    return None if cast else operands


def _lora(module: Any, inputs: Tensor) -> Tensor | None:
    if (operands := operands_of(module)) is None:
        return None
    outputs: Tensor = _Lora.apply(as_rows(inputs).to(operands[0].dtype), *operands)
    return outputs.view(*inputs.shape[:-1], outputs.shape[1])


def as_rows(inputs: Tensor) -> Tensor:
    return inputs.reshape(-1, inputs.shape[-1])


def lora_forward(
    rows: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    low_rank = rows @ a.to(rows.dtype).T
    outputs = functional.linear(rows, weight, bias)
    return outputs.addmm_(low_rank, b.to(rows.dtype).T, alpha=scale), low_rank


def lora_backward(
    grad: Tensor,
    rows: Tensor,
    low_rank: Tensor,
    weight: Tensor | None,
    a: Tensor,
    b: Tensor,
    scale: float,
) -> tuple[Tensor | None, Tensor, Tensor]:
    """The gradients of the rows (only given the weight), of A and of B."""
    low_rank_grad = (grad @ b.to(grad.dtype)).mul_(scale)
    of_rows = None if weight is None else (grad @ weight).addmm_(low_rank_grad, a.to(grad.dtype))
    return of_rows, low_rank_grad.T @ rows, grad.T @ (low_rank * scale)


class _Lora(torch.autograd.Function):
    """Adds the adapter's product into the base's, where PEFT makes three more tensors each way."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, *operands: Any) -> Tensor:
        weight, _, a, b, ctx.scale = operands
        outputs, low_rank = lora_forward(rows, *operands)
        ctx.save_for_backward(rows, low_rank, weight, a, b)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        rows, low_rank, weight, a, b = ctx.saved_tensors
        weight = weight if ctx.needs_input_grad[0] else None
        of_rows, of_a, of_b = lora_backward(grads[0], rows, low_rank, weight, a, b, ctx.scale)
        return of_rows, None, None, of_a, of_b, None


LORA = Kernel("lora", is_fused_lora, _lora)
