"""A layer's fused experts, computed without a copy of their weights.

PEFT adds `B @ A` to all experts' weights. Autograd keeps that sum, and makes a gradient of its
size. Here the factors are applied to each expert's own tokens. Experts without an adapter go the
same way, which keeps fewer activations than transformers does, and no gathered weight.

A module is admitted if a small stand-in for it gives PEFT's outputs and gradients. Adapted experts
that are not admitted take PEFT's way, and take it again in the backward pass to keep nothing.
"""

import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from launcher.compat.deepspeed import whole_shape
from launcher.compat.peft import expert_factors, lora_parameter, parameter_wrappers
from launcher.compat.torch import has_grouped_mm, has_hooks
from launcher.compat.transformers_moe import Interface, interface
from launcher.models.grouped import Projection, collect, project, spread
from launcher.models.kernels.comparison import compare
from launcher.models.kernels.kernel import Kernel, Slot, install, installed
from launcher.models.precision import rounding
from launcher.models.trial import agree, isolated, once_per_kind, shrunken

_DOWN = "down_proj"
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def fuse_experts(layer: nn.Module) -> list[Slot]:
    """No weight is read, so the layer may be a skeleton's."""
    slots = []
    for module in _outermost(layer):
        if "forward" in vars(module):  # Someone else's stays.
            continue
        if is_fused_experts(module):
            slots.append(install(_EXPERTS, module))
        elif _adapts_experts(module):
            module.forward = partial(_recomputed, module)
    return slots


def expert_warnings(model: nn.Module) -> list[str]:
    """One for each class of adapted experts that was not admitted."""
    kinds = {
        type(parameter_wrappers(module)[1]).__name__
        for module in _outermost(model)
        if _adapts_experts(module) and not is_fused_experts(module)
    }
    return [
        f"the adapter on {kind} cannot be applied to each expert's own tokens, so PEFT adds it to "
        "all of a layer's experts, in both passes. That is slower, and needs memory for two more "
        "copies of one layer's experts. adapter.experts: false avoids it."
        for kind in sorted(kinds)
    ]


def grouping_warnings(model: nn.Module, device: torch.device) -> list[str]:
    """On a CPU, torch's grouped product is such a loop too."""
    fused = (installed(one) == _EXPERTS for one in model.modules())
    if has_grouped_mm() or device.type == "cpu" or not any(fused):
        return []
    return [
        f"torch {torch.__version__} has no grouped_mm, so the experts are computed one after "
        "another. The result is the same, but torch 2.10 or newer is faster."
    ]


def is_fused_experts(module: nn.Module) -> bool:
    """Whether these are experts, bare or in PEFT's wrappers, that are computed expert by expert."""
    wrappers, base = parameter_wrappers(module)
    layout = _layout(base)
    if layout is None or any("forward" in vars(one.base_layer) for one in wrappers):
        return False
    shapes = {name: whole_shape(one) for name, one in base.named_parameters()}
    if any(len(shapes.get(name, ())) != 3 for name in (layout.up, _DOWN)):
        return False
    if _projections(module) is None:
        return False
    adapted = [wrapper.parameter_name for wrapper in reversed(wrappers)]
    return _agrees(base, adapted, shapes, repr(base), ParamWrapper.forward)


def _outermost(layer: nn.Module) -> Iterator[nn.Module]:
    """Its modules, with a nest of PEFT's wrappers and their module as one."""
    inner = {one.base_layer for one in layer.modules() if isinstance(one, ParamWrapper)}
    return (module for module in layer.modules() if module not in inner)


def _adapts_experts(module: nn.Module) -> bool:
    """A router's weight is a matrix, and a copy of that is small."""
    return any(len(whole_shape(one.get_param())) == 3 for one in parameter_wrappers(module)[0])


def _layout(base: Any) -> Interface | None:
    """A module outside transformers' interface is tried as gated experts with equal shares."""
    if (declared := interface(base)) or not callable(getattr(base, "act_fn", None)):
        return declared

    def gated(both: Tensor) -> Tensor:
        gate, up = both.chunk(2, dim=-1)
        active: Tensor = base.act_fn(gate)
        return active * up

    return Interface("gate_up_proj", transposed=True, biased=False, activation=gated, norm=None)


def _projections(module: nn.Module) -> tuple[Projection, Projection] | None:
    """None unless the experts are frozen, and have at most a plain LoRA on each projection."""
    wrappers, base = parameter_wrappers(module)
    layout = _layout(base)
    assert layout is not None
    lora = {one.parameter_name: expert_factors(one) for one in wrappers if not one.disable_adapters}
    if None in lora.values() or not lora.keys() <= {layout.up, _DOWN}:
        return None
    if any(one.merged or has_hooks(one.base_layer) for one in wrappers):
        return None
    for name, parameter in base.named_parameters():
        if parameter.requires_grad and name not in (f"{layout.up}_bias", f"{_DOWN}_bias"):
            return None
    up, down = (
        Projection(getattr(base, name), layout.transposed, lora.get(name))
        for name in (layout.up, _DOWN)
    )
    return (up, down) if up.weight.dtype in _DTYPES and down.weight.dtype in _DTYPES else None


def _otherwise(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    other = _recomputed if _adapts_experts(module) else type(module).forward
    return other(module, *args, **kwargs)


def _recomputed(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    forward = partial(type(module).forward, module, **kwargs)
    if not torch.is_grad_enabled():
        return forward(*args)
    return checkpoint(forward, *args, use_reentrant=False)


def _by_expert(module: nn.Module, /, *args: Any, **kwargs: Any) -> Tensor | None:
    """None if this is not the plain case."""
    base = parameter_wrappers(module)[1]
    if kwargs:
        names = list(inspect.signature(type(base).forward).parameters)[1 + len(args) :]
        if set(names[: len(kwargs)]) != kwargs.keys():
            return None
        args = (*args, *(kwargs[name] for name in names[: len(kwargs)]))
    if not all(isinstance(one, Tensor) and one.ndim == 2 and len(one) for one in args):
        return None
    layout, projections = _layout(base), _projections(module)
    if layout is None or projections is None or len(args) != (3 if interface(base) else 1):
        return None
    if len(args) == 3:
        return _routed(base, layout, *projections, *args)
    up, down = projections
    return project(down, None, layout.activation, project(up, None, lambda rows: rows, args[0]))


def _routed(
    base: nn.Module,
    layout: Interface,
    up: Projection,
    down: Projection,
    tokens: Tensor,
    choices: Tensor,
    weights: Tensor,
) -> Tensor:
    """Of the wide tensors, only the first projection's output is kept. The host never waits."""
    experts, order = choices.flatten().sort(stable=True)
    places = torch.arange(len(order), device=order.device)
    inverse = torch.empty_like(order).scatter_(0, order, places).view(choices.shape)
    numbers = torch.arange(len(up.weight), device=order.device, dtype=experts.dtype)
    ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)
    sorted_weights = weights.reshape(-1, 1).index_select(0, order)

    def biased(rows: Tensor, name: str) -> Tensor:
        return rows.add_(getattr(base, f"{name}_bias")[experts]) if layout.biased else rows

    def weighted(inner: Tensor, factors: Tensor) -> Tensor:
        return layout.activation(inner) * factors

    inner = biased(project(up, ends, spread, tokens, order, inverse), layout.up)
    if layout.norm:
        rows = layout.norm(biased(project(down, ends, layout.activation, inner), _DOWN), experts)
        return collect(rows * sorted_weights, order, inverse).to(tokens.dtype)
    # Weighted before the projection, its outputs need not be kept for the router's gradient.
    outputs = collect(project(down, ends, weighted, inner, sorted_weights), order, inverse)
    if layout.biased:
        bias = getattr(base, f"{_DOWN}_bias")
        shares = weights.new_zeros(len(tokens), len(bias)).scatter_add(1, choices.long(), weights)
        outputs = outputs + shares.to(bias.dtype) @ bias
    return outputs.to(tokens.dtype)


@once_per_kind
def _agrees(base: nn.Module, adapted: list[str], *kind: object) -> bool:
    trial = _small_trial(base, adapted)
    return agree(_in_trial, trial, (trial.width,), torch.float32, rounding(torch.float32))


def _agrees_on(module: nn.Module, device: torch.device) -> bool:
    """On the device, where the grouped product is another kernel. A copy would be too large."""
    wrappers, base = parameter_wrappers(module)
    if (projections := _projections(module)) is None:
        return False
    dtype = projections[0].weight.dtype
    with isolated():
        trial = _small_trial(base, [wrapper.parameter_name for wrapper in reversed(wrappers)])
    for one in trial.parameters():
        one.data = one.data.to(device, torch.float32 if one.requires_grad else dtype)
    inputs = torch.empty(1, 64, trial.width, dtype=dtype, device=device)
    return compare(Kernel("experts", bool, _in_trial), trial, (inputs,), {})


def _small_trial(base: nn.Module, adapted: list[str]) -> "_Trial":
    small = shrunken(base)
    layout = _layout(small)
    assert layout is not None
    shape, routed = getattr(small, layout.up).shape, interface(small) is not None
    for name in adapted:
        small = lora_parameter(small, name, rank=3, alpha=5)
    return _Trial(small, shape[0], shape[1 if layout.transposed else 2], routed)


def _in_trial(trial: "_Trial", inputs: Tensor) -> Tensor | None:
    return _by_expert(trial.experts, *trial.arguments(inputs))


class _Trial(nn.Module):
    """Experts behind a router of its own, which leaves some of them without a token."""

    def __init__(self, experts: nn.Module, count: int, width: int, routed: bool) -> None:
        super().__init__()
        self.experts, self.count, self.width, self.routed = experts, count, width, routed

    def arguments(self, inputs: Tensor) -> tuple[Tensor, ...]:
        # The largest inputs pass any usual clamp, and still round too little to move one across.
        tokens = inputs.flatten(0, -2) / 32
        if not self.routed:
            return (torch.cat([tokens.roll(expert, 1) for expert in range(self.count)]),)
        choices = (
            torch.arange(2 * len(tokens), device=tokens.device).view(-1, 2) * 3 % 5 % self.count
        )
        return tokens, choices, tokens[:, :2] / tokens.norm(dim=1, keepdim=True)

    def forward(self, inputs: Tensor) -> Any:
        return self.experts(*self.arguments(inputs))


_EXPERTS = Kernel(
    "experts",
    is_fused_experts,
    _by_expert,
    any_arguments=True,
    otherwise=_otherwise,
    compare=_agrees_on,
)
