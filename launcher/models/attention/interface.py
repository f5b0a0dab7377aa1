"""The attention function that transformers' layers call for a packed row."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from launcher.models.attention.choice import Choice
from launcher.models.attention.way import Kind
from launcher.models.packing import Packing

PACKED = "launcher_packed"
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
    choice = packing.choice or Choice()
    gpu = query.is_cuda or choice.as_on_gpu
    kind = Kind(
        device=query.device,
        dtype=value.dtype,
        heads=query.shape[1],
        key_heads=key.shape[1],
        width=query.shape[-1],
        value_width=value.shape[-1],
        scale=float(query.shape[-1] ** -0.5 if scaling is None else scaling),
        causal=packing.causal,
        window=(sliding_window or None) if packing.causal else None,
        softcap=softcap,
        sinks=s_aux is not None,
        gpu=gpu,
        tile=1024 if gpu else 512,
    )
    # Under autocast, float32 norms or position encodings leave queries and keys wider.
    query, key, value = (
        one.squeeze(0).transpose(0, 1).to(value.dtype) for one in (query, key, value)
    )
    key, value = packing.whole(key), packing.whole(value)
    sinks = None if s_aux is None else s_aux.flatten()
    return choice.way_for(kind).attend(query, key, value, sinks, kind, packing)[None], None


AttentionInterface.register(PACKED, packed_attention)
