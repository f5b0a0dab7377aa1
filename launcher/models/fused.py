"""The commonest modules with backward passes of their own, which copy and keep less.

A module is fused only if a small stand-in for it gives the same outputs and gradients both ways.
Each call that is not the plain case, as under PEFT's `disable_adapter()`, goes to its own forward.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn import functional

from launcher.compat.bitsandbytes import forget_inputs
from launcher.compat.deepspeed import whole_shape
from launcher.compat.peft import Operands, lora_linear, plain_operands
from launcher.compat.torch import has_hooks
from launcher.models.experts import fuse_experts
from launcher.models.precision import rounding
from launcher.models.trial import agree, isolated, once_per_kind, stand_in

Kernel = Callable[[Any, Tensor], Tensor | None]
"""From a module and its input to its output, or to None if this is not the plain case."""

_WIDTH, _INNER = 8, 12
"""Of the linears that stand in for a model's."""


def fuse(layer: nn.Module) -> None:
    """Within one layer, whose weights every engine gathers together."""
    fuse_experts(layer)
    for module in layer.modules():
        if _is_fused_lora(module):
            _install(_lora, module)
        elif is_fused_mlp(module):
            _install(_gated_mlp, module)
        elif _is_fused_norm(module):
            _install(_rms_norm, module)
        elif type(module).__name__ == "Linear8bitLt":
            module.register_forward_hook(forget_inputs)


def is_fused_mlp(module: nn.Module) -> bool:
    """Whether `fuse` takes it for a gated MLP. No weight is read, so it may be a skeleton's."""
    parts = dict(module.named_children())
    activation = getattr(module, "act_fn", None)
    if not ({"gate_proj", "up_proj", "down_proj"} <= parts.keys() and callable(activation)):
        return False
    if not (_runs_its_class(module) and _is_fused_lora(parts["down_proj"])):
        return False
    if isinstance(activation, nn.Module) and activation.state_dict(keep_vars=True):
        if any(one.requires_grad for one in activation.parameters()):
            return False
        activation = nn.LeakyReLU(0.3)  # Its values may not be at hand, and both ways only call it.
    return _mlp_agrees(module, activation)


@once_per_kind
def _mlp_agrees(module: nn.Module, activation: Callable[[Tensor], Tensor]) -> bool:
    # Both ways do the same arithmetic, so even in half precision they must not round differently.
    return all(
        agree(
            _gated_mlp,
            stand_in(module, act_fn=activation, **_small_projections(dtype)),
            (_WIDTH,),
            dtype,
        )
        for dtype in (torch.float32, torch.bfloat16)
    )


def _small_projections(dtype: torch.dtype) -> dict[str, nn.Module]:
    up = _WIDTH, _INNER
    projections = {}
    for name, shape in {"gate_proj": up, "up_proj": up, "down_proj": up[::-1]}.items():
        projections[name] = _small_lora(*shape, dtype)
        _install(_lora, projections[name])
    return projections


def _small_lora(inputs: int, outputs: int, dtype: torch.dtype) -> nn.Module:
    base = nn.Linear(inputs, outputs, dtype=dtype).requires_grad_(False)
    return lora_linear(base, rank=4, alpha=6)


def _is_fused_lora(module: nn.Module) -> bool:
    return (
        type(module) is lora.Linear
        and _runs_its_class(module)
        and plain_operands(module) is not None
        and _lora_agrees(lora.Linear.forward)
    )


@cache
@isolated()
def _lora_agrees(forward: object) -> bool:
    """One trial serves all layers, for as long as their class has this `forward`."""
    return agree(_lora, _small_lora(_WIDTH, _INNER, torch.float32), (_WIDTH,), torch.float32)


def _is_fused_norm(module: nn.Module) -> bool:
    if not (hasattr(module, "variance_epsilon") and _runs_its_class(module)):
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


def _runs_its_class(module: nn.Module) -> bool:
    """A forward that someone else has put on the instance stays."""
    forward = vars(module).get("forward")
    return forward is None or getattr(forward, "func", None) is _dispatch


def _install(kernel: Kernel, module: nn.Module) -> None:
    module.forward = partial(_dispatch, kernel, module)


def _dispatch(kernel: Kernel, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    outputs = kernel(module, args[0]) if len(args) == 1 and not kwargs else None
    return type(module).forward(module, *args, **kwargs) if outputs is None else outputs


def _operands(module: Any) -> Operands | None:
    if type(module) is not lora.Linear or (operands := plain_operands(module)) is None:
        return None
    # Some architectures keep a layer in float32, which autocast then casts for each product.
    device, dtype = operands[0].device.type, operands[0].dtype
    cast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) != dtype
    return None if cast else operands


def _lora(module: Any, inputs: Tensor) -> Tensor | None:
    if (operands := _operands(module)) is None:
        return None
    outputs: Tensor = _Lora.apply(_rows(inputs).to(operands[0].dtype), *operands)
    return outputs.view(*inputs.shape[:-1], outputs.shape[1])


def _gated_mlp(module: Any, inputs: Tensor) -> Tensor | None:
    # The down projection is not called here, and a hook is how PEFT passes it `adapter_names`.
    if has_hooks(down := module.down_proj) or (operands := _operands(down)) is None:
        return None
    gate, up = _rows(module.gate_proj(inputs)), _rows(module.up_proj(inputs))
    outputs: Tensor = _GatedLora.apply(module.act_fn, gate, up, *operands)
    return outputs.view(*inputs.shape[:-1], outputs.shape[1])


def _rms_norm(module: Any, inputs: Tensor) -> Tensor | None:
    if module.weight.requires_grad:
        return None
    outputs: Tensor = _RmsNorm.apply(inputs, module.weight, module.variance_epsilon)
    return outputs


def _rows(inputs: Tensor) -> Tensor:
    return inputs.reshape(-1, inputs.shape[-1])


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
