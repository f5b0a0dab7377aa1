"""torch's `scaled_dot_product_attention`, with a call for each example."""

from itertools import groupby

import torch
from torch import Tensor
from torch.nn import functional

from launcher.models.attention import blockwise
from launcher.models.attention.way import Kind, Way, of_one_width
from launcher.models.packing import Packing


def attend(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, kind: Kind, packing: Packing
) -> Tensor:
    query, key, value = of_one_width(query, key, value)
    if kind.causal:
        sizes = packing.contexts
        parts = zip(query.split(packing.lengths), key.split(sizes), value.split(sizes), strict=True)
        attended = torch.cat([_causally(q, k, v, kind) for q, k, v in parts])
    else:
        attended = _both_ways(query, key, value, kind, packing.lengths)
    return attended if attended.shape[-1] == kind.value_width else attended[..., : kind.value_width]


def _both_ways(query: Tensor, key: Tensor, value: Tensor, kind: Kind, lengths: list[int]) -> Tensor:
    """An encoder's texts are short and many, so neighbours of one length share a call."""
    runs = [(len(list(run)), length) for length, run in groupby(lengths)]
    sizes = [count * length for count, length in runs]
    outputs = []
    for shape, *parts in zip(runs, *(one.split(sizes) for one in (query, key, value)), strict=True):
        own, keys, values = (part.unflatten(0, shape) for part in parts)
        outputs.append(_call(own, keys, values, kind).flatten(0, 1))
    return torch.cat(outputs)


def _causally(query: Tensor, key: Tensor, value: Tensor, kind: Kind) -> Tensor:
    """One example, whose queries may be only the last of its tokens."""
    own, length = len(query), len(key)
    window = min(kind.window or length, length)
    # The kernels skip the hidden half only without a mask. In a long example, that is worth
    # some idle queries.
    if window == length and (own == length or 2 * own > length > kind.tile):
        if own < length:
            query = functional.pad(query, (0, 0, 0, 0, length - own, 0))
        return _call(query[None], key[None], value[None], kind, causal=True).squeeze(0)[-own:]
    if own * length > kind.tile**2:  # The kernels would keep the mask for the backward pass.
        return blockwise.attend(query, key, value, None, kind, Packing([own], contexts=[length]))
    mask = query.new_ones(own, length, dtype=torch.bool)
    mask = mask.tril(length - own).triu(length - own + 1 - window)
    return _call(query[None], key[None], value[None], kind, mask).squeeze(0)


def _call(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    kind: Kind,
    mask: Tensor | None = None,
    causal: bool = False,
) -> Tensor:
    """On (examples, tokens, heads, width)."""
    query, key, value = (one.transpose(1, 2) for one in (query, key, value))
    group = query.shape[1] // key.shape[1]
    if kind.gpu and group > 1:  # Of CUDA's fused kernels, only flash attention shares key heads.
        key, value = (one.repeat_interleave(group, dim=1) for one in (key, value))
    shared = key.shape[1] != query.shape[1]
    return functional.scaled_dot_product_attention(
        query, key, value, mask, is_causal=causal, scale=kind.scale, enable_gqa=shared
    ).transpose(1, 2)


SDPA = Way("torch's attention", attend, lambda kind: kind.softcap is None and not kind.sinks)
