"""Attention for several examples in one row, each of which attends only to itself.

Its cost follows the sum of the examples' squared lengths, and no mask of the whole row is built.
"""

from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, PreTrainedModel

PACKED = "launcher_packed"


@dataclass
class Packing:
    """Given to the model as the keyword `packing`, which it hands on to every attention layer."""

    lengths: list[int]
    windows: set[int | None] = field(default_factory=set)
    """The sliding windows that the layers asked for."""
    causal: bool = True


def obstacle(model: PreTrainedModel) -> str | None:
    """What the architecture itself says against packing."""
    config = model.config.get_text_config()
    layer_types = set(getattr(config, "layer_types", None) or ())
    if others := layer_types - {"full_attention", "sliding_attention"}:
        return f"it has layers of type {min(others)}"
    if not model.is_backend_compatible():
        return "its attention cannot be replaced"
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = {part.get("rope_type") for part in (rope, *rope.values()) if isinstance(part, dict)}
    if kinds & {"dynamic", "longrope"}:
        return "its position encoding depends on the longest example"
    return None


def declared_window(model: PreTrainedModel) -> int | None:
    config = model.config.get_text_config()
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"]
    return getattr(config, "sliding_window", None) if "sliding_attention" in layer_types else None


def packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    packing: Packing | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Takes (1, heads, tokens, width), and returns (1, tokens, heads, width)."""
    # A model that loses the keyword on the way leaks, which the probe at the start then finds.
    packing = packing or Packing([query.shape[2]])
    packing.windows.add(sliding_window)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    if not packing.causal:
        return _attend_both_ways(query, key, value, scale, packing.lengths), None
    examples = zip(*(one.split(packing.lengths, dim=2) for one in (query, key, value)), strict=True)
    outputs = [_attend(q, k, v, scale, sliding_window, softcap, s_aux) for q, k, v in examples]
    return torch.cat([output.transpose(1, 2) for output in outputs], dim=1), None


def _attend_both_ways(
    query: Tensor, key: Tensor, value: Tensor, scale: float, lengths: list[int]
) -> Tensor:
    """An encoder's texts are short and many, so neighbours of one length share a call."""
    runs = [(len(list(run)), length) for length, run in groupby(lengths)]
    sizes = [count * length for count, length in runs]
    by_token = (one[0].transpose(0, 1).split(sizes) for one in (query, key, value))
    outputs = []
    for shape, *parts in zip(runs, *by_token, strict=True):
        own, keys, values = (part.unflatten(0, shape).transpose(1, 2) for part in parts)
        attended = functional.scaled_dot_product_attention(
            own, keys, values, scale=scale, enable_gqa=keys.shape[1] != own.shape[1]
        )
        outputs.append(attended.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs)[None]


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    _, heads, length, _ = query.shape
    plain_softmax = softcap is None and sinks is None
    window = min(window or length, length)
    causal = plain_softmax and window == length
    # Of CUDA's fused kernels, only the one for half precision without a mask shares key heads.
    shares_heads = plain_softmax and (query.is_cpu or (causal and _has_flash_kernel(value)))
    if not shares_heads:
        key, value = (one.repeat_interleave(heads // one.shape[1], dim=1) for one in (key, value))
    mask = None
    if not causal:
        mask = query.new_ones(length, length, dtype=torch.bool).tril().triu(1 - window)
    if plain_softmax:
        return functional.scaled_dot_product_attention(
            query, key, value, mask, is_causal=causal, scale=scale, enable_gqa=shares_heads
        )
    assert mask is not None
    scores = query @ key.transpose(2, 3) * scale
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    scores = scores.float().masked_fill(~mask, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float().view(1, -1, 1, 1).expand(1, -1, length, 1)], -1)
    return scores.softmax(-1)[..., :length].to(value.dtype) @ value


def _has_flash_kernel(value: Tensor) -> bool:
    return value.dtype != torch.float32 and torch.cuda.get_device_capability(value.device) >= (8, 0)


AttentionInterface.register(PACKED, packed_attention)
