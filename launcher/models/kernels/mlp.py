"""A gated MLP whose down projection has a LoRA, with a backward pass that keeps less."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from launcher.compat.torch import has_hooks
from launcher.models.kernels.kernel import Kernel, install, runs_its_class
from launcher.models.kernels.lora import (
    INNER,
    LORA,
    WIDTH,
    as_rows,
    is_fused_lora,
    lora_backward,
    lora_forward,
    operands_of,
    small_lora,
)
from launcher.models.trial import agree, once_per_kind, stand_in


def is_fused_mlp(module: nn.Module) -> bool:
    """Whether `fuse` takes it for a gated MLP. No weight is read, so it may be a skeleton's."""
    parts = dict(module.named_children())
    activation = getattr(module, "act_fn", None)
    if not ({"gate_proj", "up_proj", "down_proj"} <= parts.keys() and callable(activation)):
        return False
    if not (runs_its_class(module) and is_fused_lora(parts["down_proj"])):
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
            (WIDTH,),
            dtype,
        )
        for dtype in (torch.float32, torch.bfloat16)
    )


def _small_projections(dtype: torch.dtype) -> dict[str, nn.Module]:
    up = WIDTH, INNER
    projections = {}
    for name, shape in {"gate_proj": up, "up_proj": up, "down_proj": up[::-1]}.items():
        projections[name] = small_lora(*shape, dtype)
        install(LORA, projections[name])
    return projections


def _gated_mlp(module: Any, inputs: Tensor) -> Tensor | None:
    # The down projection is not called here, and a hook is how PEFT passes it `adapter_names`.
    if has_hooks(down := module.down_proj) or (operands := operands_of(down)) is None:
        return None
    gate, up = as_rows(module.gate_proj(inputs)), as_rows(module.up_proj(inputs))
    outputs: Tensor = _GatedLora.apply(module.act_fn, gate, up, *operands)
    return outputs.view(*inputs.shape[:-1], outputs.shape[1])


class _GatedLora(torch.autograd.Function):
    """Keeps two of a gated MLP's four wide tensors, and makes the other two again."""

    @staticmethod
    def forward(
        ctx: Any, activation: Callable[[Tensor], Tensor], gate: Tensor, up: Tensor, *operands: Any
    ) -> Tensor:
        weight, _, a, b, ctx.scale = operands
        outputs, low_rank = lora_forward((activation(gate) * up).to(weight.dtype), *operands)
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
        grad, of_a, of_b = lora_backward(grads[0], rows, low_rank, weight, a, b, ctx.scale)
        assert grad is not None
        of_up = grad * active
        (of_gate,) = torch.autograd.grad(active, gate, grad.mul_(up))
        return None, of_gate, of_up, None, None, of_a, of_b, None


MLP = Kernel("mlp", is_fused_mlp, _gated_mlp)
