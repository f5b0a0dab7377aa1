"""FlashAttention's algorithm in plain torch, for any device and any kind of attention.

Scores exist for one tile of queries and keys at a time, and the backward pass computes them again.
Both passes are operators, so that a dry run which counts memory skips their loops.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from launcher.models.attention.way import Kind, Way, sink_gradient
from launcher.models.packing import Packing

_LOWEST = -1e30
"""In place of -inf, which would give NaN for a query that sees no key of a tile."""


def attend(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, kind: Kind, packing: Packing
) -> Tensor:
    settings = packing.lengths, packing.contexts, kind.scale, kind.causal
    attended: Tensor = _Blockwise.apply(
        query, key, value, sinks, (*settings, kind.window, kind.softcap, kind.tile)
    )
    return attended


class _Blockwise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, settings: Any
    ) -> Any:
        with torch.autocast(query.device.type, enabled=False):
            attended, logsumexp = torch.ops.launcher.blockwise(query, key, value, sinks, *settings)
        ctx.save_for_backward(query, key, value, attended, logsumexp, sinks)
        ctx.settings = settings
        return attended

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, attended, logsumexp, sinks = ctx.saved_tensors
        with torch.autocast(gradient.device.type, enabled=False):
            of_inputs = torch.ops.launcher.blockwise_backward(
                gradient, *inputs, attended, logsumexp, *ctx.settings
            )
        of_sinks = None
        if ctx.needs_input_grad[3]:
            of_sinks = sink_gradient(sinks, logsumexp, attended, gradient)
        return *(one.to(attended.dtype) for one in of_inputs), of_sinks, None


@dataclass(frozen=True)
class _Tiling:
    lengths: Sequence[int]
    contexts: Sequence[int]
    scale: float
    causal: bool
    window: int | None
    softcap: float | None
    tile: int

    def __iter__(self) -> Iterator[tuple[slice, list[slice], int]]:
        """Queries of one example, the stretches of keys that they see, and the first one's key."""
        queries = keys = 0
        for length, context in zip(self.lengths, self.contexts, strict=True):
            for start in range(0, length, self.tile):
                count, own = min(self.tile, length - start), keys + context - length + start
                first = max(keys, own - self.window + 1) if self.window else keys
                end = own + count if self.causal else keys + context
                stops = range(end, first, -self.tile)
                seen = [slice(max(stop - self.tile, first), stop) for stop in stops]
                yield slice(queries + start, queries + start + count), seen, own
            queries, keys = queries + length, keys + context

    def scores(self, query: Tensor, key: Tensor) -> Tensor:
        """In float32, from queries that are scaled already."""
        scores = (query @ key.mT).float()
        return scores.div_(self.softcap).tanh_().mul_(self.softcap) if self.softcap else scores

    def hide(self, scores: Tensor, queries: slice, diagonal: int) -> Tensor:
        """`diagonal` is the column of the first query's own key."""
        rows, columns = queries.stop - queries.start, scores.shape[-1]
        ahead = self.causal and diagonal < columns - 1
        behind = self.window and diagonal + rows > self.window
        if ahead or behind:
            hidden = scores.new_full((rows, columns), -torch.inf)
            bias = hidden.triu(diagonal + 1)
            if self.window:
                bias += hidden.tril(diagonal - self.window)
            scores.unflatten(1, (rows, -1)).add_(bias[:, None])
        return scores


def _by_key_head(tensor: Tensor, key_heads: int) -> Tensor:
    """From (tokens, heads, width) to (key heads, tokens times heads for each, width)."""
    return tensor.unflatten(1, (key_heads, -1)).transpose(0, 1).flatten(1, 2)


def _put(target: Tensor, by_key_head: Tensor) -> None:
    grouped = by_key_head.unflatten(1, (len(target), -1)).transpose(0, 1)
    target.unflatten(1, (len(by_key_head), -1)).copy_(grouped)


def _product_dtype(query: Tensor) -> torch.dtype:
    """Most CPUs multiply half precision more slowly."""
    return query.dtype if query.is_cuda else torch.float32


def _outputs(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    shape = query.shape[:2]
    return query.new_empty(*shape, value.shape[-1]), query.new_empty(shape, dtype=torch.float32)


def _forward(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, *settings: Any
) -> tuple[Tensor, Tensor]:
    tiling, key_heads, dtype = _Tiling(*settings), key.shape[1], _product_dtype(query)
    attended, logsumexp = _outputs(query, key, value)
    for queries, seen, own in tiling:
        rows = _by_key_head(query[queries].to(dtype) * tiling.scale, key_heads)
        if sinks is None:
            highest = rows.new_full((*rows.shape[:2], 1), _LOWEST, dtype=torch.float32)
        else:
            each = sinks.float()[:, None].expand(queries.stop - queries.start, -1, 1)
            highest = _by_key_head(each, key_heads)
        total = torch.full_like(highest, sinks is not None)
        summed = highest.new_zeros(*rows.shape[:2], value.shape[-1])
        for keys in seen:
            tile_key, tile_value = (one[keys].transpose(0, 1).to(dtype) for one in (key, value))
            scores = tiling.hide(tiling.scores(rows, tile_key), queries, own - keys.start)
            before, highest = highest, torch.maximum(highest, scores.amax(-1, keepdim=True))
            weights, kept = scores.sub_(highest).exp_(), (before - highest).exp_()
            total = total * kept + weights.sum(-1, keepdim=True)
            # Divided first, since a sum of a tile's values could overflow float16.
            summed.mul_(kept).addcmul_(weights.div_(total).to(dtype) @ tile_value, total)
        _put(attended[queries], summed.div_(total))
        _put(logsumexp[queries, :, None], highest + total.log())
    return attended, logsumexp


def _gradients(
    gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    of_key, of_value = (one.new_zeros(one.shape, dtype=torch.float32) for one in (key, value))
    return query.new_empty(query.shape), of_key, of_value


def _backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attended: Tensor,
    logsumexp: Tensor,
    *settings: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    tiling, key_heads, dtype = _Tiling(*settings), key.shape[1], _product_dtype(query)
    of_query, of_key, of_value = _gradients(gradient, query, key, value)
    for queries, seen, own in tiling:
        rows = _by_key_head(query[queries].to(dtype) * tiling.scale, key_heads)
        incoming = _by_key_head(gradient[queries].to(dtype), key_heads)
        shift = _by_key_head(logsumexp[queries, :, None], key_heads)
        mean = (_by_key_head(attended[queries], key_heads).float() * incoming).sum(-1, keepdim=True)
        of_rows = torch.zeros_like(rows, dtype=torch.float32)
        for keys in seen:
            tile_key, tile_value = (one[keys].transpose(0, 1).to(dtype) for one in (key, value))
            scores = tiling.scores(rows, tile_key)
            cap = tiling.softcap
            derivative = (scores / cap).square_().neg_().add_(1) if cap else None
            weights = tiling.hide(scores, queries, own - keys.start).sub_(shift).exp_()
            of_value[keys].add_((weights.to(dtype).mT @ incoming).transpose(0, 1))
            of_scores = weights.mul_((incoming @ tile_value.mT).float().sub_(mean))
            of_scores = (of_scores if derivative is None else of_scores.mul_(derivative)).to(dtype)
            of_rows += of_scores @ tile_key
            of_key[keys].add_((of_scores.mT @ rows).transpose(0, 1))
        _put(of_query[queries], of_rows.mul_(tiling.scale))
    return of_query, of_key, of_value


_INPUTS = "Tensor query, Tensor key, Tensor value"
_SETTINGS = "int[] lengths, int[] contexts, float scale, bool causal, int? window, float? softcap"
_library = torch.library.Library("launcher", "FRAGMENT")
_library.define(f"blockwise({_INPUTS}, Tensor? sinks, {_SETTINGS}, int tile) -> (Tensor, Tensor)")
_library.define(
    f"blockwise_backward(Tensor gradient, {_INPUTS}, Tensor attended, Tensor logsumexp, "
    f"{_SETTINGS}, int tile) -> (Tensor, Tensor, Tensor)"
)
_library.impl("blockwise", _forward, "CompositeExplicitAutograd")
_library.impl("blockwise", _outputs, "Meta")
_library.impl("blockwise_backward", _backward, "CompositeExplicitAutograd")
_library.impl("blockwise_backward", _gradients, "Meta")

BLOCKWISE = Way("blockwise attention", attend, lambda kind: True)
