"""The commonest modules with backward passes of their own, which copy and keep less.

They give the values of PEFT's and transformers' code, and replace it only where that is the very
code they were written after.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn import functional
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

Operands = tuple[Tensor, Tensor | None, Tensor, Tensor, float]
"""A LoRA linear's weight, bias, A, B and scale."""


def fuse(layer: nn.Module) -> None:
    """Within one layer, whose weights every engine gathers together."""
    module: Any
    for module in layer.modules():
        if _is_plain_lora(module):
            module.forward = partial(_lora, module)
        elif is_fused_mlp(module):
            module.forward = partial(_gated_mlp, module)
        elif _written_as(module, LlamaRMSNorm) and not module.weight.requires_grad:
            module.forward = partial(_rms_norm, module)
        elif type(module).__name__ == "Linear8bitLt":
            module.register_forward_hook(_forget_inputs)


def is_fused_mlp(module: Any) -> bool:
    return (
        _written_as(module, LlamaMLP)
        and _is_plain_lora(module.down_proj)
        and not any(one.requires_grad for one in module.act_fn.parameters())
    )


def _written_as(module: nn.Module, model: type[nn.Module]) -> bool:
    """transformers copies a class into each architecture that has it."""
    own, known = (getattr(kind.forward, "__code__", None) for kind in (type(module), model))
    return all(
        getattr(own, part, None) == getattr(known, part)
        for part in ("co_code", "co_names", "co_consts")
    )


def _is_plain_lora(module: Any) -> bool:
    if type(module) is not lora.Linear or type(module.base_layer) is not nn.Linear:
        return False
    (name,) = module.active_adapters
    return (
        not module.lora_variant
        and module.lora_B[name].bias is None
        and type(module.lora_dropout[name]) is nn.Identity
        and not any(one.requires_grad for one in module.base_layer.parameters())
    )


def _operands(module: Any) -> Operands:
    (name,), base = module.active_adapters, module.base_layer
    a, b = module.lora_A[name].weight, module.lora_B[name].weight
    return base.weight, base.bias, a, b, module.scaling[name]


def _computes_as_stored(weight: Tensor) -> bool:
    """Some architectures keep a layer in float32, which autocast then casts for each product."""
    device = weight.device.type
    return not torch.is_autocast_enabled(device) or torch.get_autocast_dtype(device) == weight.dtype


def _lora(module: Any, inputs: Tensor) -> Tensor:
    weight = module.base_layer.weight
    if not _computes_as_stored(weight):
        return cast(Tensor, lora.Linear.forward(module, inputs))
    outputs: Tensor = _Lora.apply(_rows(inputs).to(weight.dtype), *_operands(module))
    return outputs.view(*inputs.shape[:-1], outputs.shape[1])


def _gated_mlp(module: Any, inputs: Tensor) -> Tensor:
    if not _computes_as_stored(module.down_proj.base_layer.weight):
        return cast(Tensor, LlamaMLP.forward(module, inputs))
    gate, up = _rows(module.gate_proj(inputs)), _rows(module.up_proj(inputs))
    outputs: Tensor = _GatedLora.apply(module.act_fn, gate, up, *_operands(module.down_proj))
    return outputs.view(*inputs.shape[:-1], outputs.shape[1])


def _rows(inputs: Tensor) -> Tensor:
    return inputs.reshape(-1, inputs.shape[-1])


def _rms_norm(module: Any, inputs: Tensor) -> Tensor:
    outputs: Tensor = _RmsNorm.apply(inputs, module.weight, module.variance_epsilon)
    return outputs


def _forget_inputs(module: nn.Module, inputs: object, outputs: Tensor) -> None:
    """bitsandbytes keeps them for the weight's gradient, even where a layer is recomputed."""
    context: Any = outputs.grad_fn
    if hasattr(context, "tensors"):
        context.tensors = None, None, None
    elif hasattr(context, "A"):  # On a CPU.
        context.A = None


def _forward(
    rows: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    low_rank = rows @ a.to(rows.dtype).T
    outputs = functional.linear(rows, weight, bias)
    return outputs.addmm_(low_rank, b.to(rows.dtype).T, alpha=scale), low_rank


def _backward(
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
        outputs, low_rank = _forward(rows, *operands)
        ctx.save_for_backward(rows, low_rank, weight, a, b)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        rows, low_rank, weight, a, b = ctx.saved_tensors
        weight = weight if ctx.needs_input_grad[0] else None
        of_rows, of_a, of_b = _backward(grads[0], rows, low_rank, weight, a, b, ctx.scale)
        return of_rows, None, None, of_a, of_b, None


class _GatedLora(torch.autograd.Function):
    """Keeps two of a gated MLP's four wide tensors, and makes the other two again."""

    @staticmethod
    def forward(
        ctx: Any, activation: Callable[[Tensor], Tensor], gate: Tensor, up: Tensor, *operands: Any
    ) -> Tensor:
        weight, _, a, b, ctx.scale = operands
        outputs, low_rank = _forward((activation(gate) * up).to(weight.dtype), *operands)
        ctx.activation = activation
        ctx.save_for_backward(gate, up, low_rank, weight, a, b)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        gate, up, low_rank, weight, a, b = ctx.saved_tensors
        with torch.enable_grad():
            gate = gate.detach().requires_grad_()
            active = ctx.activation(gate)
        rows = (active * up).to(weight.dtype)
        grad, of_a, of_b = _backward(grads[0], rows, low_rank, weight, a, b, ctx.scale)
        assert grad is not None
        of_up = grad * active
        (of_gate,) = torch.autograd.grad(active, gate, grad.mul_(up))
        return None, of_gate, of_up, None, None, of_a, of_b, None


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
