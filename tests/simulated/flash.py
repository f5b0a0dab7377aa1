"""FlashAttention 2 as torch calls it, by its definition and within the real kernel's limits.

Tensors are (tokens, heads, width) with cumulative lengths, or (batch, tokens, heads, width)
without. The limits are those that torch's `flash_api.cpp` checks. The real kernel gives garbage
where the lengths do not fit the tensors, and this one raises an error.
"""

from itertools import pairwise

import torch

from tests.simulated.cuda import properties


def forward(
    query, key, value, query_edges, key_edges, max_q, max_k, dropout, causal, debug_mask, **options
):
    """The output, and the float32 log-sum-exp of the scores as ([batch,] heads, tokens)."""
    _check(query, key, value, dropout)
    output = torch.empty_like(query, memory_format=torch.contiguous_format)
    lse = torch.empty(*query.shape[:-3], query.shape[-2], query.shape[-3])
    for own, context in _sequences(query, key, query_edges, key_edges, max_q, max_k):
        scores, _ = _scores(query[own], key[context], causal, **options)
        total = scores.logsumexp(-1)
        total[total == -torch.inf] = torch.inf  # A query that sees no key gives zeros.
        weights = _rounded((scores - total[..., None]).exp(), query)
        output[own] = (weights @ _by_head(value[context], query)).transpose(0, 1)
        lse.transpose(-1, -2)[own] = total.T
    state = torch.zeros(2, dtype=torch.uint64)
    return output, lse, state, torch.zeros((), dtype=torch.uint64), query.new_empty(0)


def backward(
    gradient, query, key, value, output, lse, query_edges, key_edges, max_q, max_k, dropout, causal,
    state, unused, **options,
):  # fmt: skip
    """Like the real one, it trusts the output and the log-sum-exp that it is given."""
    _check(query, key, value, dropout)
    _require(gradient.dtype == output.dtype == query.dtype, "query and dout must have one dtype")
    _require(gradient.shape == output.shape == query.shape, "out and dout must have query's shape")
    rows = (*query.shape[:-3], query.shape[-2], query.shape[-3])
    _require(lse.dtype == torch.float32 and lse.shape == rows, f"lse must be float32 of {rows}")
    to_query, to_key, to_value = (torch.empty_like(one) for one in (query, key, value))
    for own, context in _sequences(query, key, query_edges, key_edges, max_q, max_k):
        scores, scale = _scores(query[own], key[context], causal, **options)
        weights = (scores - lse.transpose(-1, -2)[own].T[..., None]).exp()
        arriving, queries, outputs = (
            _by_head(one[own], query) for one in (gradient, query, output)
        )
        keys, values = (_by_head(one[context], query) for one in (key, value))
        through_total = (arriving * outputs).sum(-1, keepdim=True)
        to_scores = _rounded(weights * (arriving @ values.mT - through_total), query)
        to_query[own] = (to_scores @ keys * scale).transpose(0, 1)
        to_key[context] = _by_key_head(to_scores.mT @ queries * scale, key)
        to_value[context] = _by_key_head(_rounded(weights, query).mT @ arriving, key)
    return to_query, to_key, to_value


def _require(condition, message):
    if not condition:
        raise RuntimeError(f"FlashAttention: {message}")


def _check(query, key, value, dropout):
    width = query.shape[-1]
    _require(properties.major >= 8, "only Ampere GPUs or newer are supported")
    _require(query.dtype in (torch.float16, torch.bfloat16), "only fp16 and bf16 are supported")
    _require(query.dtype == key.dtype == value.dtype, "query, key and value must have one dtype")
    _require(key.shape == value.shape, "key and value must have the same shape")
    _require(key.shape[-1] == width, "query and key must have the same head dimension")
    _require(width <= 256, "the head dimension must be at most 256")
    _require(width % 8 == 0, "the head dimension must be a multiple of 8")
    _require(query.shape[-2] % key.shape[-2] == 0, "the key's heads must divide the query's")
    contiguous = all(one.stride(-1) == 1 for one in (query, key, value))
    _require(contiguous, "each input must have a contiguous last dimension")
    _require(dropout == 0, "dropout is not simulated")


def _sequences(query, key, query_edges, key_edges, max_q, max_k):
    """For each sequence, the index of its queries and that of its keys."""
    if query_edges is None and key_edges is None:
        _require(query.dim() == 4 and len(query) == len(key), "expected equal batches")
        return [(row, row) for row in range(len(query))]
    _require(query.dim() == 3, "expected (tokens, heads, width) with cu_seqlens")
    # There the real one moves shared heads into the place of tokens, and lays out its lse so.
    decoding = max_q == 1 and query.shape[1] > key.shape[1]
    _require(not decoding, "its branch for decoding, at max_seqlen_q == 1, is not simulated")
    parts = _slices(query_edges, len(query), max_q), _slices(key_edges, len(key), max_k)
    _require(len(parts[0]) == len(parts[1]) > 0, "both cu_seqlens must have batch size + 1 entries")
    return zip(*parts, strict=True)


def _slices(edges, tokens, longest):
    _require(edges.dtype == torch.int32 and edges.is_contiguous(), "cu_seqlens must be dense int32")
    edges = edges.tolist()
    _require(edges[0] == 0 and edges[-1] == tokens, "cu_seqlens must cover all tokens")
    fit = all(0 <= end - start <= longest for start, end in pairwise(edges))
    _require(fit, "a sequence is longer than max_seqlen")
    return [slice(start, end) for start, end in pairwise(edges)]


def _scores(
    query, key, causal, scale=None, window_size_left=None, window_size_right=None, **others
):
    """With the hidden ones at minus infinity. The last query is aligned with the last key."""
    given = [name for name, value in others.items() if value is not None and name != "num_splits"]
    _require(not given, f"{given} is not simulated")
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = _by_head(query, query) @ _by_head(key, query).mT * scale
    ahead = torch.arange(len(key)) - torch.arange(len(key) - len(query), len(key))[:, None]
    for reach, distance in (window_size_left, -ahead), (0 if causal else window_size_right, ahead):
        if reach is not None and reach >= 0:
            scores.masked_fill_(distance > reach, -torch.inf)
    return scores, scale


def _by_head(tensor, query):
    """In float32 as (heads, tokens, width), with a head for each of the query's."""
    return tensor.float().transpose(0, 1).repeat_interleave(query.shape[-2] // tensor.shape[-2], 0)


def _by_key_head(gradient, key):
    return gradient.unflatten(0, (key.shape[-2], -1)).sum(1).transpose(0, 1)


def _rounded(tensor, like):
    """The kernel's products take their factors in half precision."""
    return tensor.to(like.dtype).float()
