"""What a layer asks of its attention, and what a way of computing it offers."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from launcher.models.packing import Packing


@dataclass(frozen=True)
class Kind:
    """All about a layer's attention that stays the same from one micro-batch to the next."""

    device: torch.device
    dtype: torch.dtype
    heads: int
    key_heads: int
    width: int
    value_width: int
    scale: float
    causal: bool = True
    window: int | None = None
    """A query sees this many keys, its own among them."""
    softcap: float | None = None
    sinks: bool = False
    gpu: bool = False
    tile: int = 512
    """Plain torch code makes scores or a mask for at most this many queries and keys at once."""

    @property
    def half(self) -> bool:
        return self.dtype in (torch.float16, torch.bfloat16)


Attend = Callable[[Tensor, Tensor, Tensor, Tensor | None, Kind, Packing], Tensor]
"""Takes queries, keys and values as (tokens, heads, width), and a sink for each head.

Each example has all its keys, and its queries are those of its last tokens.
"""


@dataclass(frozen=True)
class Way:
    name: str
    attend: Attend
    takes: Callable[[Kind], bool]
    runs_on: Callable[[torch.device], bool] = lambda device: True
    compiled: bool = False


def of_one_width(*tensors: Tensor) -> list[Tensor]:
    """Fused kernels want a multiple of 8, for keys and values alike. Zeros change no score."""
    width = -(-max(one.shape[-1] for one in tensors) // 8) * 8
    return [
        one if one.shape[-1] == width else functional.pad(one, (0, width - one.shape[-1]))
        for one in tensors
    ]


def sink_gradient(sinks: Tensor, logsumexp: Tensor, attended: Tensor, gradient: Tensor) -> Tensor:
    """A sink is a key whose value is 0. `logsumexp` is (tokens, heads), and counts the sinks."""
    weights = (sinks.float() - logsumexp).exp()
    return -(weights * (attended.float() * gradient).sum(-1)).sum(0).to(sinks.dtype)
