"""Finds the routed experts and the routers of a mixture by their shapes and their places."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import nn
from transformers import PreTrainedModel

_COUNT = re.compile(r"^(?!.*(shared|zero)).*(experts|expert_num|expert_count)$")
_ROUTER = re.compile(r"router|gating$|gate$", re.IGNORECASE)
_CONVOLUTIONS = (nn.Conv1d, nn.ConvTranspose1d)


@dataclass
class Mixture:
    """Everything is empty for a dense model."""

    fused: list[str] = field(default_factory=list)
    """The parameters that hold one projection of all of a layer's experts."""
    listed: dict[str, str] = field(default_factory=dict)
    """The linear layers of experts that are modules, each with a name that all experts share."""
    routers: set[str] = field(default_factory=set)
    """The modules and parameters that weigh experts, the gate of a shared expert among them."""

    @property
    def experts(self) -> list[str]:
        return [*self.fused, *self.listed]


def mixture_of(base: PreTrainedModel) -> Mixture:
    settings = vars(base.config.get_text_config()).items()
    counts = {n for key, n in settings if _COUNT.search(key) and type(n) is int and n > 1}
    found, holders = Mixture(), {}
    for name, module in base.named_modules():
        if not re.search(r"\.\d+\.", name) or "shared" in name or name in found.listed:
            continue
        named = "expert" in f"{name} {type(module).__name__}".lower()
        if fused := list(_stacks(name, module, counts, named)):
            found.fused += [f"{name}.{own}" for own, _ in fused]
            holders[name] = holders[_holder(name)] = len(fused[0][1])
        elif _is_list(module) and (named or len(module) in counts):
            for own, layer in module.named_modules():
                if isinstance(layer, nn.Linear):
                    found.listed[f"{name}.{own}"] = f"{name}.*.{own.partition('.')[2]}"
            holders[_holder(name)] = len(module)
    width = base.get_input_embeddings().weight.shape[1] if holders else 0
    for holder, count in holders.items():
        block = holder.rpartition(".")[0]
        for name, sibling in base.get_submodule(block).named_children():
            if f"{block}.{name}" not in holders:
                found.routers.update(_routers(f"{block}.{name}", sibling, {count} - {width}))
    found.routers.difference_update(found.experts)
    return found


def _stacks(
    name: str, module: nn.Module, counts: set[int], named: bool
) -> Iterator[tuple[str, nn.Parameter]]:
    if isinstance(module, (nn.Linear, *_CONVOLUTIONS)):
        return
    for own, weight in module.named_parameters(recurse=False):
        if "bias" in own or min(weight.shape, default=1) == 1:
            continue
        stacked = weight.ndim == 3 and (named or len(weight) in counts)
        # A few put the experts' matrices one below the other.
        if stacked or (weight.ndim == 2 and ".experts." in name and own != "weight"):
            yield own, weight


def _is_list(module: nn.Module) -> bool:
    """Of alike MLPs."""
    if not isinstance(module, nn.ModuleList | nn.ModuleDict) or len(module) < 2:
        return False
    return len({type(one) for one in module.children()}) == 1 and len(_linears(module)) > len(
        module
    )


def _holder(name: str) -> str:
    """The outermost module that is nothing but the experts."""
    outer = re.match(r".*?\.experts(?=\.)", name)
    return outer[0] if outer else name


def _routers(name: str, module: nn.Module, counts: set[int]) -> Iterator[str]:
    """Beside the experts, what ends in one score for each of them, or in a single weight."""
    linears = _linears(module)
    scores = bool(linears) and linears[-1].out_features in counts
    if scores or _ROUTER.search(type(module).__name__) or name.endswith(".router"):
        yield from (own for own, _ in module.named_modules(prefix=name))
        yield from (own for own, _ in module.named_parameters(prefix=name))
    for own, layer in module.named_modules(prefix=name):
        if isinstance(layer, nn.Linear) and layer.out_features == 1:
            yield own


def _linears(module: nn.Module) -> list[nn.Linear]:
    return [layer for layer in module.modules() if isinstance(layer, nn.Linear)]
