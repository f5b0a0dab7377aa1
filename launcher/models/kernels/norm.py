"""RMS norm."""

from typing import Any

import torch
from torch import Tensor, nn

from launcher.compat.deepspeed import whole_shape
from launcher.models.kernels.kernel import Kernel, runs_its_class
from launcher.models.precision import rounding
from launcher.models.trial import agree, once_per_kind, stand_in


def _is_fused_norm(module: nn.Module) -> bool:
    if not (hasattr(module, "variance_epsilon") and runs_its_class(module)):
        return False
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    if weight is None or weight.requires_grad:
        return False
    return _norm_agrees(module, whole_shape(weight))


@once_per_kind
def _norm_agrees(module: nn.Module, shape: torch.Size) -> bool:
    full, half = torch.float32, torch.bfloat16
    values = torch.randn(shape, dtype=full)
    # Norms that are equal in float32 differ in where they round. Mixed dtypes bring that out.
    return (
        agree(_rms_norm, stand_in(module, weight=values), shape, full)
        and agree(_rms_norm, stand_in(module, weight=values.to(half)), shape, full)
        and agree(_rms_norm, stand_in(module, weight=values), shape, half, rounding(half))
    )


def _rms_norm(module: Any, inputs: Tensor) -> Tensor | None:
    if module.weight.requires_grad:
        return None
    outputs: Tensor = _RmsNorm.apply(inputs, module.weight, module.variance_epsilon)
    return outputs


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        norm = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True, dtype=torch.float32)
        factor = norm.square_().div_(inputs.shape[-1]).add_(epsilon).rsqrt_()
        ctx.save_for_backward(inputs, weight, factor)
        normal = (inputs * factor).to(inputs.dtype)
        return normal.to(torch.result_type(normal, weight)).mul_(weight)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, factor = ctx.saved_tensors
        grad = (grads[0] * weight).float()
        along = (grad * inputs).mean(-1, keepdim=True).mul_(factor.square())
        return grad.addcmul_(inputs, along, value=-1).mul_(factor), None, None


RMS_NORM = Kernel("rms_norm", _is_fused_norm, _rms_norm)
