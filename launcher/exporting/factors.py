"""An adapter as bare factors, with every scale folded in."""

from typing import NamedTuple

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn


class FoldedFactors(NamedTuple):
    """The update is `b @ a`."""

    a: Tensor
    b: Tensor


def folded(model: nn.Module) -> dict[str, FoldedFactors]:
    """By module, and all of the highest rank. PEFT's own layers say what rsLoRA and the patterns
    make of each scale."""
    layers = {name: one for name, one in model.named_modules() if isinstance(one, LoraLayer)}
    rank = max(layer.r["default"] for layer in layers.values())
    found = {}
    for name, layer in layers.items():
        a, b = (one["default"].weight.detach().float() for one in (layer.lora_A, layer.lora_B))
        spare = rank - len(a)
        a, b = (torch.nn.functional.pad(*one) for one in ((a, (0, 0, 0, spare)), (b, (0, spare))))
        found[name] = FoldedFactors(a.contiguous(), b * layer.scaling["default"])
    return found


def rank_of(factors: dict[str, FoldedFactors]) -> int:
    return len(next(iter(factors.values())).a)
