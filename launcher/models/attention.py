"""Attention for several examples in one row, each of which attends only to itself.

Its cost follows the sum of the examples' squared lengths, and no mask of the whole row is built.
"""

from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface

from launcher.compat.torch import varlen_attention
from launcher.models.packing import Packing

PACKED = "launcher_packed"
_LONG = 512
_NEEDLESS = {"position_ids", "cache_position", "seq_idx", "cu_seq_lens_q", "cu_seq_lens_k"}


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
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes (1, heads, tokens, width), and returns (1, tokens, heads, width)."""
    # A model that loses the keyword on the way leaks, which the probe at the start then finds.
    packing = packing or Packing([query.shape[2]])
    packing.windows.add(sliding_window)
    others["attention_mask"] = attention_mask
    packing.ignored |= {name for name in others.keys() - _NEEDLESS if torch.is_tensor(others[name])}
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    # Under autocast, float32 norms or position encodings leave queries and keys wider.
    query, key, value = (
        one.squeeze(0).transpose(0, 1).to(value.dtype) for one in (query, key, value)
    )
    if packing.places is not None:
        # In float32, because the backward pass adds up a term for each example that shares a token.
        key, value = (one.float().index_select(0, packing.places).to(one) for one in (key, value))
    if softcap is None and s_aux is None and has_flash_kernel(query, value):
        attended = _attend_at_once(query, key, value, scale, sliding_window, packing)
    elif packing.causal:
        sizes = packing.contexts
        examples = zip(
            query.split(packing.lengths), key.split(sizes), value.split(sizes), strict=True
        )
        attended = torch.cat(
            [_attend(q, k, v, scale, sliding_window, softcap, s_aux) for q, k, v in examples]
        )
    else:
        attended = _attend_both_ways(query, key, value, scale, packing.lengths)
    return attended[None], None


def on_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda


def has_flash_attention(tensor: Tensor) -> bool:
    """Whether its device has FlashAttention 2."""
    nvidia = tensor.is_cuda and not torch.version.hip
    return nvidia and torch.cuda.get_device_capability(tensor.device) >= (8, 0)


def has_flash_kernel(query: Tensor, value: Tensor) -> bool:
    """Within the limits of FlashAttention 2 that hold on every GPU which has it."""
    width = query.shape[-1]
    fits = width == value.shape[-1] and width % 8 == 0 and width <= 192
    fits = fits and query.dtype != torch.float32
    return fits and has_flash_attention(query) and varlen_attention() is not None


def attention_warnings(device: torch.device, dtype: torch.dtype) -> list[str]:
    """Of a GPU that has the kernel for packed rows, under a torch that does not offer it."""
    could = dtype != torch.float32 and has_flash_attention(torch.empty(0, device=device))
    if not could or varlen_attention():
        return []
    return [
        f"torch {torch.__version__} has no flash attention for packed rows, so each example has "
        "a call of its own. The result is the same, but torch 2.11 or newer is faster."
    ]


def _attend_at_once(
    query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, packing: Packing
) -> Tensor:
    """With fewer queries than keys, the kernel takes them for the last ones, as they are here."""
    attend = varlen_attention()
    assert attend
    attended = attend(
        query,
        key,
        value,
        *packing.edges(query.device),
        max(packing.lengths),
        max(packing.contexts),
        scale=scale,
        window_size=((window or 0) - 1, 0) if packing.causal else (-1, -1),
    )
    assert isinstance(attended, Tensor)
    return attended


def _attend_both_ways(
    query: Tensor, key: Tensor, value: Tensor, scale: float, lengths: list[int]
) -> Tensor:
    """An encoder's texts are short and many, so neighbours of one length share a call."""
    runs = [(len(list(run)), length) for length, run in groupby(lengths)]
    sizes = [count * length for count, length in runs]
    outputs = []
    for shape, *parts in zip(runs, *(one.split(sizes) for one in (query, key, value)), strict=True):
        own, keys, values = (part.unflatten(0, shape).transpose(1, 2) for part in parts)
        attended = functional.scaled_dot_product_attention(
            own, keys, values, scale=scale, enable_gqa=keys.shape[1] != own.shape[1]
        )
        outputs.append(attended.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """One example, whose queries may be only the last of its tokens."""
    own, length, heads = len(query), len(key), query.shape[1]
    plain_softmax = softcap is None and sinks is None
    window = min(window or length, length)
    # The kernels skip the hidden half only without a mask. In a long example, that is worth
    # some idle queries.
    worth_it = own == length or 2 * own > length > _LONG
    square = plain_softmax and window == length and worth_it
    if square and own < length:
        query = functional.pad(query, (0, 0, 0, 0, length - own, 0))
    query, key, value = (one.transpose(0, 1)[None] for one in (query, key, value))
    # Of CUDA's fused kernels, only flash attention shares key heads.
    shares_heads = plain_softmax and not on_gpu(query)
    if not shares_heads:
        key, value = (one.repeat_interleave(heads // one.shape[1], dim=1) for one in (key, value))
    mask = None
    if not square:
        mask = query.new_ones(own, length, dtype=torch.bool)
        mask = mask.tril(length - own).triu(length - own + 1 - window)
    if plain_softmax:
        attended = functional.scaled_dot_product_attention(
            query, key, value, mask, is_causal=square, scale=scale, enable_gqa=shares_heads
        )
    else:
        assert mask is not None
        scores = query @ key.transpose(2, 3) * scale
        if softcap is not None:
            scores = torch.tanh(scores / softcap) * softcap
        scores = scores.float().masked_fill(~mask, -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.float().view(1, -1, 1, 1).expand(1, -1, own, 1)], -1)
        attended = scores.softmax(-1)[..., :length].to(value.dtype) @ value
    return attended.squeeze(0).transpose(0, 1)[-own:]


AttentionInterface.register(PACKED, packed_attention)
