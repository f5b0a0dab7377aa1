"""RMS norm. It keeps its input and one number for each row, and reads each tensor once."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from launcher.compat.deepspeed import whole_shape
from launcher.models.kernels.compiler import compiled
from launcher.models.kernels.kernel import Kernel, runs_its_class
from launcher.models.precision import rounding
from launcher.models.trial import agree, once_per_kind, stand_in


class _NormForm(NamedTuple):
    plus_one: bool
    """Whether it multiplies by `1 + weight`, as Gemma's does."""
    rounds_first: bool
    """Whether it returns to the input's dtype before the weight, as Llama's does, or after."""


def _epsilon(module: nn.Module) -> Any:
    return getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)


def _takes(form: _NormForm, module: nn.Module) -> bool:
    if not (isinstance(_epsilon(module), float) and runs_its_class(module)):
        return False
    parameters = dict(module.named_parameters())
    if parameters.keys() != {"weight"} or len(shape := whole_shape(parameters["weight"])) != 1:
        return False
    return _norm_agrees(module, form, shape)


@once_per_kind
def _norm_agrees(module: nn.Module, form: _NormForm, shape: torch.Size) -> bool:
    full, half = torch.float32, torch.bfloat16
    values, fused = torch.randn(shape, dtype=full), partial(_rms_norm, form)
    # Norms that are equal in float32 differ in where they round. Mixed dtypes bring that out.
    return (
        agree(fused, stand_in(module, weight=nn.Parameter(values)), shape, full)
        and agree(fused, stand_in(module, weight=values.to(half)), shape, full)
        and agree(fused, stand_in(module, weight=values), shape, half, rounding(half))
    )


def _rms_norm(form: _NormForm, module: Any, inputs: Tensor) -> Tensor | None:
    if inputs.ndim == 4 and inputs.stride(1) < inputs.stride(2):  # Heads, as attention has them.
        turned = _rms_norm(form, module, inputs.transpose(1, 2))
        return None if turned is None else turned.transpose(1, 2)
    if inputs.shape[-1:] != module.weight.shape:
        return None
    rows = inputs.reshape(-1, inputs.shape[-1])
    outputs: Tensor = _RmsNorm.apply(rows, module.weight, _epsilon(module), form)
    return outputs.view(inputs.shape)


@compiled
def _normalized(
    rows: Tensor, weight: Tensor, epsilon: float, plus_one: bool, rounds_first: bool
) -> tuple[Tensor, Tensor]:
    norm = torch.linalg.vector_norm(rows, dim=-1, keepdim=True, dtype=torch.float32)
    factor = norm.square_().div_(rows.shape[-1]).add_(epsilon).rsqrt_()
    normal = rows * factor
    if rounds_first:
        dtype = torch.promote_types(rows.dtype, weight.dtype)
        return normal.to(rows.dtype).to(dtype).mul_(weight), factor
    return normal.mul_(weight.float() + 1 if plus_one else weight).to(rows.dtype), factor


@compiled
def _norm_gradients(
    grad: Tensor, rows: Tensor, weight: Tensor, factor: Tensor, plus_one: bool, trained: bool
) -> tuple[Tensor, Tensor | None]:
    """The weight's is given for each row. A sum over rows would be compiled anew for many."""
    of_weight = (rows * factor).mul_(grad) if trained else None
    scaled = grad * (weight.float() + 1 if plus_one else weight.float())
    along = (scaled * rows).mean(-1, keepdim=True).mul_(factor.square())
    return scaled.addcmul_(rows, -along).mul_(factor).to(rows.dtype), of_weight


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, epsilon: float, form: _NormForm) -> Tensor:
        outputs, factor = _normalized(rows, weight, epsilon, *form)
        ctx.plus_one = form.plus_one
        ctx.save_for_backward(rows, weight, factor)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, factor = ctx.saved_tensors
        grad, trained = grads[0].contiguous(), ctx.needs_input_grad[1]
        of_rows, by_row = _norm_gradients(grad, rows, weight, factor, ctx.plus_one, trained)
        return of_rows, None if by_row is None else by_row.sum(0).to(weight.dtype), None, None


RMS_NORMS = tuple(
    Kernel("rms_norm", partial(_takes, form), partial(_rms_norm, form))
    for form in (_NormForm(False, True), _NormForm(True, False), _NormForm(False, False))
)
