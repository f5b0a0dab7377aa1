"""FlexAttention: one compiled kernel for the whole row, which can cap the scores.

Each query sees one stretch of the keys, so the block mask follows from the examples' lengths on the
host. Uncompiled, FlexAttention would build the whole row's scores, so it never runs that way.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from launcher.compat.torch import let_vary
from launcher.models.attention.flash import is_modern_gpu
from launcher.models.attention.way import Kind, Way
from launcher.models.packing import Packing
from launcher.models.transfer import on_device

BLOCK = 128
_SHORTEST = BLOCK + 1
"""A row of a single block would be compiled anew, so shorter ones are padded."""
Options = tuple[tuple[str, int], ...]
_SMALL_TILES: Options = (
    *((f"fwd_BLOCK_{name}", 32) for name in ("M", "N")),
    *((f"bwd_BLOCK_{name}", 32) for name in ("M1", "N1", "M2", "N2")),
    *((f"{part}_num_stages", 1) for part in ("fwd", "bwd")),
    *((f"{part}_num_warps", 4) for part in ("fwd", "bwd")),
)
"""For GPUs whose shared memory does not hold torch's default tiles of a wide head."""


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    kind: Kind,
    packing: Packing,
    options: Options = (),
) -> Tensor:
    mask = packing.once(("blocks", kind.window), lambda: _mask_on_device(packing, kind))
    inputs = [_laid_out(one) for one in (query, key, value)]
    if sinks is not None:
        inputs.append(sinks.float().clone())
    # There is one graph with gradients and one without, whichever of the inputs need them.
    trains = torch.is_grad_enabled() and any(one.requires_grad for one in inputs)
    inputs = [
        one if trains and one.requires_grad else one.detach().requires_grad_(trains)
        for one in inputs
    ]
    for one in inputs[:3]:
        let_vary(one, 0)
    cap = None
    if softcap := kind.softcap:  # As a tensor, it is not compiled in, and a trial can lower it.
        cap = packing.once(("cap", softcap), lambda: torch.full((), softcap, device=kind.device))
    variant = kind.dtype, kind.heads, kind.key_heads, kind.width, kind.value_width, kind.scale
    run = compiled_kernel((*variant, kind.sinks, cap is None, options))
    # The compiler would make a graph for each dtype of autocast, even of one that is off.
    with torch.set_grad_enabled(trains), torch.autocast(kind.device.type, torch.half, False, False):
        attended: Tensor = run(mask, cap, kind.scale, options, *inputs)
    return attended if len(attended) == len(query) else attended[: len(query)]


def _laid_out(tensor: Tensor) -> Tensor:
    """A copy, because the graph would depend on the strides of a view and of its base."""
    if len(tensor) < _SHORTEST:
        tensor = functional.pad(tensor, (0, 0, 0, 0, 0, _SHORTEST - len(tensor)))
    return tensor.clone(memory_format=torch.contiguous_format)


@cache
def compiled_kernel(variant: object) -> Callable[..., Any]:
    """Each variant has code of its own, because torch limits the graphs for a function."""
    own = FunctionType(kernel.__code__.replace(), kernel.__globals__, argdefs=kernel.__defaults__)
    return torch.compile(own, fullgraph=True, dynamic=False)


def kernel(
    mask: list[Tensor],
    cap: Tensor | None,
    scale: float,
    options: Options,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None = None,
) -> Tensor:
    if not torch.compiler.is_compiling():
        raise RuntimeError("torch.compile is disabled in this process")
    first, last, *blocks = mask

    def sees(row: Tensor, head: Tensor, query_place: Tensor, key_place: Tensor) -> Tensor:
        return (key_place >= first[query_place]) & (key_place <= last[query_place])

    def capped(score: Tensor, row: Tensor, head: Tensor, at: Tensor, to: Tensor) -> Tensor:
        assert cap is not None
        return torch.tanh(score * (1 / cap)) * cap

    layout: list[Any] = [(query.shape[0], key.shape[0]), *blocks, (BLOCK, BLOCK), sees]
    found: Any = flex_attention(  # type: ignore[call-overload]
        query.transpose(0, 1)[None],
        key.transpose(0, 1)[None],
        value.transpose(0, 1)[None],
        score_mod=None if cap is None else capped,
        block_mask=BlockMask(*layout),
        scale=scale,
        enable_gqa=True,
        kernel_options=dict(options),
        return_aux=None if sinks is None else AuxRequest(lse=True),
    )
    if sinks is not None:
        attended, others = found
        found = (attended * torch.sigmoid(others.lse - sinks[:, None])[..., None]).to(query.dtype)
    by_token: Tensor = found.squeeze(0).transpose(0, 1)
    return by_token


def seen_keys(packing: Packing, window: int | None) -> tuple[np.ndarray, np.ndarray]:
    """The first and the last key that each query sees. Both rise along the row."""
    ends = np.cumsum(packing.contexts)
    first = np.repeat(ends - packing.contexts, packing.lengths)
    last = packing.own_keys() if packing.causal else np.repeat(ends - 1, packing.lengths)
    return np.maximum(first, last - window + 1) if window else first, last


def block_lists(first: np.ndarray, last: np.ndarray, keys: int) -> list[np.ndarray]:
    """As `BlockMask` takes them: by block of queries, then by block of keys, partial before full.

    A block that reaches beyond the row's end is never full.
    """
    starts = np.arange(0, len(first), BLOCK)[:, None]
    ends, whole = np.minimum(starts + BLOCK, len(first)) - 1, starts + BLOCK <= len(first)
    low = np.arange(0, keys, BLOCK)
    since, until = np.searchsorted(last, low), np.searchsorted(first, low + BLOCK)  # In queries.
    touched = np.maximum(since, starts) < np.minimum(until, ends + 1)
    full = (low >= first[ends]) & (low + BLOCK - 1 <= last[starts]) & whole
    partial = touched & ~full
    return [
        part[None, None]
        for chosen in (partial, full, partial.T, full.T)
        for part in (chosen.sum(1), np.argsort(~chosen, axis=1, kind="stable"))
    ]


def _mask_on_device(packing: Packing, kind: Kind) -> list[Tensor]:
    bounds = seen_keys(packing, kind.window)
    first, last = (np.pad(one, (0, max(_SHORTEST - len(one), 0)), "edge") for one in bounds)
    lists = block_lists(first, last, max(sum(packing.contexts), _SHORTEST))
    tensors = []
    for numbers in (first, last, *lists):
        host = torch.empty(numbers.shape, dtype=torch.int32).copy_(torch.from_numpy(numbers))
        tensors.append(on_device(host, kind.device))
        let_vary(tensors[-1], *([0] if numbers.ndim == 1 else range(2, numbers.ndim)))
    return tensors


def _takes(kind: Kind) -> bool:
    return kind.half and all(16 <= width <= 256 for width in (kind.width, kind.value_width))


FLEX = Way("FlexAttention", attend, _takes, is_modern_gpu, compiled=True)
FLEX_IN_SMALL_TILES = replace(FLEX, attend=partial(attend, options=_SMALL_TILES))
