"""A gated MLP (SwiGLU, GeGLU), whose activation is one kernel each way.

Of its four wide tensors, the gate and the up projection are kept. The other two are made again,
unless the down projection is one that keeps its own input.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import activations

from launcher.compat.torch import has_hooks
from launcher.models.dropout import kept
from launcher.models.kernels import compiler
from launcher.models.kernels.kernel import Kernel, runs_its_class
from launcher.models.kernels.lora import (
    INNER,
    WIDTH,
    Backward,
    Products,
    as_rows,
    bypassed,
    go_together,
    is_fused_lora,
    project,
    shaped,
    small_lora,
    tensors_of,
)
from launcher.models.trial import agree, once_per_kind, stand_in

Activation = str | Callable[[Tensor], Tensor]
"""One that is compiled goes by name: "silu", or GELU's `approximate`."""

_COMPILED = {
    nn.SiLU: "silu",
    activations.SiLUActivation: "silu",
    activations.GELUActivation: "none",
    activations.GELUTanh: "tanh",
    activations.NewGELUActivation: "tanh",
}
_APART, _JOINED = ("gate_proj", "up_proj"), ("gate_up_proj",)


def is_gated_mlp(module: nn.Module) -> bool:
    """No weight is read, so it may be a skeleton's."""
    parts = dict(module.named_children())
    if not {*_projections(module), "down_proj"} <= parts.keys() or not runs_its_class(module):
        return False
    name = _activation_name(module)
    if not callable(activation := getattr(module, name, None)):
        return False
    if type(activation) not in _COMPILED and not is_fused_lora(parts["down_proj"]):
        return False
    if isinstance(activation, nn.Module) and activation.state_dict(keep_vars=True):
        if any(one.requires_grad for one in activation.parameters()):
            return False
        activation = nn.LeakyReLU(0.3)  # Its values may not be at hand, and both ways only call it.
    return _mlp_agrees(module, activation)


def is_fused_mlp(module: nn.Module) -> bool:
    """Whether the down projection is part of the kernel too, so that its input is not kept."""
    return is_gated_mlp(module) and is_fused_lora(module.get_submodule("down_proj"))


def _projections(module: nn.Module) -> tuple[str, ...]:
    return _JOINED if hasattr(module, "gate_up_proj") else _APART


def _activation_name(module: nn.Module) -> str:
    return "act_fn" if hasattr(module, "act_fn") else "activation_fn"


@once_per_kind
def _mlp_agrees(module: nn.Module, activation: Callable[[Tensor], Tensor]) -> bool:
    names = _projections(module)
    parts: dict[str, Any] = {name: small_lora(WIDTH, 2 * INNER // len(names)) for name in names}
    parts |= {"down_proj": small_lora(INNER, WIDTH), _activation_name(module): activation}
    with compiler.as_written():
        return agree(_gated_mlp, stand_in(module, **parts), (WIDTH,), torch.float32)


def _gated_mlp(module: Any, inputs: Tensor) -> Tensor | None:
    own, down = getattr(module, _activation_name(module)), bypassed(module.down_proj)
    activation: Activation = own
    if type(own) in _COMPILED and not has_hooks(own):
        activation = _COMPILED[type(own)]
    elif down is None:
        return None
    wide = _wide([getattr(module, name) for name in _projections(module)], inputs)
    gate, up = as_rows(wide[0]), as_rows(wide[1]) if len(wide) > 1 else None
    if down is None:
        inner = _Gated.apply(activation, gate, up)
        outputs: Tensor = module.down_proj(inner.view(*inputs.shape[:-1], inner.shape[1]))
        return outputs
    products = Products.of([down], inputs)
    outputs = _GatedLora.apply(activation, products, down.dtype, gate, up, *tensors_of([down]))
    return shaped(outputs, down, wide[0])


def _wide(linears: Sequence[nn.Module], inputs: Tensor) -> list[Tensor]:
    known = [operands for linear in linears if (operands := bypassed(linear))]
    if len(known) == len(linears) and go_together(known):
        return project(known, inputs)
    return [linear(inputs) for linear in linears]


def _halves(gate: Tensor, up: Tensor | None) -> Sequence[Tensor]:
    """Without `up`, the two lie side by side."""
    return gate.chunk(2, 1) if up is None else (gate, up)


def _active(activation: Activation, gate: Tensor) -> Tensor:
    """A new tensor."""
    if not isinstance(activation, str):
        return activation(gate).clone()
    if activation == "silu":
        return functional.silu(gate)
    return functional.gelu(gate, approximate=activation)


def _through(activation: Activation, grad: Tensor, gate: Tensor) -> Tensor:
    """The gate's gradient, from that of its activation."""
    of_gate: Tensor
    if activation == "silu":
        of_gate = torch.ops.aten.silu_backward(grad, gate)
    elif isinstance(activation, str):
        of_gate = torch.ops.aten.gelu_backward(grad, gate, approximate=activation)
    else:
        with torch.enable_grad():
            gate = gate.detach().requires_grad_()
            (of_gate,) = torch.autograd.grad(activation(gate), gate, grad)
    return of_gate


def _kept(mask: tuple[Any, ...], dtype: torch.dtype) -> Tensor:
    rows, columns, p = mask
    return kept(rows, columns, p, dtype)


def _forward(
    gate: Tensor, up: Tensor | None, activation: Activation, dtype: torch.dtype, *mask: Any
) -> tuple[Tensor, ...]:
    """The down projection's input, and with a mask also its adapter's."""
    gate, up = _halves(gate, up)
    inner = _active(activation, gate).mul_(up).to(dtype)
    return (inner, _kept(mask, dtype).mul_(inner)) if mask else (inner,)


def _backward(
    gate: Tensor,
    up: Tensor | None,
    activation: Activation,
    grad: Tensor,
    again: bool,
    of_dropped: Tensor | None = None,
    *mask: Any,
) -> tuple[Tensor | None, ...]:
    """The gradients of the gate and of `up`, and `again` what the adapter was given."""
    joined, inner = up is None, None
    gate, up = _halves(gate, up)
    if of_dropped is not None:
        inner = _kept(mask, grad.dtype)
        grad = torch.addcmul(grad, inner, of_dropped)
    of_gate = _through(activation, (grad * up).to(gate.dtype), gate)
    active = _active(activation, gate)
    if again:
        inner = (active * up).to(grad.dtype) if inner is None else inner.mul_(active).mul_(up)
    of_up = active.mul_(grad)
    return (torch.cat([of_gate, of_up], 1), None, inner) if joined else (of_gate, of_up, inner)


_KERNELS = {one: compiler.compiled(one) for one in (_forward, _backward)}


def _run(
    function: Any, gate: Tensor, up: Tensor | None, activation: Activation, *more: Any
) -> Sequence[Any]:
    kernel = _KERNELS[function] if isinstance(activation, str) else function
    results: Sequence[Any] = kernel(gate, up, activation, *more)
    return results


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, activation: Activation, gate: Tensor, up: Tensor | None) -> Tensor:
        ctx.activation = activation
        ctx.save_for_backward(gate, up)
        inner: Tensor = _run(_forward, gate, up, activation, gate.dtype)[0]
        return inner

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        return None, *_run(_backward, gate, up, ctx.activation, grads[0], False)[:2]


class _GatedLora(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        activation: Activation,
        products: Products,
        dtype: torch.dtype,
        gate: Tensor,
        up: Tensor | None,
        *tensors: Any,
    ) -> Tensor:
        mask = products.masks[0] if products.masks else ()
        inner, *dropped = _run(_forward, gate, up, activation, dtype, *mask)
        (outputs,), saved = products.forward(inner, dropped, tensors)
        ctx.activation, ctx.products = activation, products
        ctx.save_for_backward(gate, up, *saved)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (gate, up, *saved), masks = ctx.saved_tensors, ctx.products.masks
        backward = Backward(ctx.products, saved, grads)
        adapted = backward.through_adapters()
        more = (adapted, *masks[0]) if masks else ()
        grad = backward.through_bases(None if masks else adapted)
        of_gate, of_up, inner = _run(_backward, gate, up, ctx.activation, grad, True, *more)
        return None, None, None, of_gate, of_up, *backward.of_tensors(inner, ())


MLP = Kernel("mlp", is_gated_mlp, _gated_mlp)
