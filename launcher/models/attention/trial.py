"""Holding a way of computing attention against the definition, on the device that will train."""

from contextlib import nullcontext
from dataclasses import replace
from math import ceil

import numpy as np
import torch
from torch import Tensor

from launcher.models.attention.way import Kind, Way
from launcher.models.kernels import compiler
from launcher.models.packing import Packing
from launcher.models.precision import rounding

_ROWS = (
    [(301, 0), (1, 0), (131, 0), (17, 0)],
    [(277, 0), (290, 139), (141, 140), (29, 3)],
    [(1, 0)],
)
"""Each example's length, and how much of it is the first one's prefix. They cross the kernels'
blocks, which have up to 128 tokens. The last row is that of a rank without work."""
_INPUTS = "queries", "keys", "values", "sinks"
_PARTS = "outputs", "outputs in an evaluation", *(f"gradients for the {name}" for name in _INPUTS)


def objection(way: Way, kind: Kind) -> str | None:
    """Why this way must not be used for this kind, if there is a reason."""
    if way.compiled and not compiler.is_on():
        return "torch.compile does not work on this node"
    compiling = compiler.compiling() if way.compiled else nullcontext()
    try:
        with compiling, torch.enable_grad(), torch.autocast(kind.device.type, enabled=False):
            for row in _ROWS:
                if wrong := _wrong_part(way, _sharpened(kind), row):
                    return f"its {wrong} differ from those of plain attention"
    except torch.OutOfMemoryError:  # That says nothing of the way.
        raise
    except Exception as error:  # A kernel or its compiler may raise anything.
        said = str(error).strip().partition("\n")[0][:200].rstrip(".")
        return f"it failed with {type(error).__name__}: {said}"
    return None


def _sharpened(kind: Kind) -> Kind:
    """So that a window, a cap and tiles matter in short examples. None of them is compiled in."""
    window = kind.window and min(kind.window, 37)
    kind = replace(kind, window=window, softcap=kind.softcap and 2.0, tile=128 // _shorter(kind))
    if kind.gpu:
        return kind
    key_heads = min(kind.key_heads, 2)
    return replace(
        kind, key_heads=key_heads, heads=key_heads * min(kind.heads // kind.key_heads, 2)
    )


def _shorter(kind: Kind) -> int:
    """A CPU takes only the plain ways, whose tiles shrink with the examples."""
    return 1 if kind.gpu else 4


def _wrong_part(way: Way, kind: Kind, row: list[tuple[int, int]]) -> str | None:
    row = [(ceil(length / _shorter(kind)), ceil(shared / _shorter(kind))) for length, shared in row]
    examples = [
        np.where(np.arange(length) < shared * kind.causal, 0, number)
        for number, (length, shared) in enumerate(row)
    ]
    packing, kept, places = Packing.sharing(examples, kind.device)
    packing.causal = kind.causal
    generator = torch.Generator().manual_seed(0)

    def drawn(*shape: int, size: float = 1) -> Tensor:
        values = torch.randn(shape, generator=generator, device="cpu") * size
        return values.to(kind.device, kind.dtype).requires_grad_()

    query = drawn(len(kept), kind.heads, kind.width, size=1 / (kind.scale * kind.width**0.5))
    key, value = (drawn(len(kept), kind.key_heads, n) for n in (kind.width, kind.value_width))
    sinks = drawn(kind.heads) if kind.sinks else None
    inputs = [one for one in (query, key, value, sinks) if one is not None]
    given = query, packing.whole(key), packing.whole(value), sinks, kind, packing
    found = way.attend(*given)
    with torch.no_grad():  # As in an evaluation, for which a compiled way has another kernel.
        evaluated = way.attend(*given)

    exact = torch.float32 if kind.half else torch.float64  # A site may have turned TF32 on.
    wide = [one.detach().to(exact).requires_grad_() for one in inputs]
    index, lengths = torch.from_numpy(places).to(kind.device), [length for length, _ in row]
    alone = zip(*(one[index].split(lengths) for one in wide[:3]), strict=True)
    expected = torch.cat([by_definition(kind, *parts, *wide[3:]) for parts in alone])
    expected = expected[torch.from_numpy(kept).to(kind.device)]

    gradient = drawn(*expected.shape).detach()
    ours = found, evaluated, *torch.autograd.grad(found, inputs, gradient)
    theirs = expected, expected, *torch.autograd.grad(expected, wide, gradient.to(exact))
    pairs = zip(_PARTS, ours, theirs, strict=False)
    return next((part for part, own, due in pairs if not _alike(own, due, kind, len(kept))), None)


def by_definition(
    kind: Kind, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None
) -> Tensor:
    """One whole example, with all its scores at once."""
    key, value = (one.repeat_interleave(kind.heads // kind.key_heads, 1) for one in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * kind.scale
    if kind.softcap:
        scores = torch.tanh(scores / kind.softcap) * kind.softcap
    if kind.causal:
        places = torch.arange(len(query), device=query.device)
        back = places[:, None] - places
        scores = scores.masked_fill((back < 0) | (back >= (kind.window or len(query))), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(query), 1)], -1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(key)], value)


def _alike(found: Tensor, expected: Tensor, kind: Kind, tokens: int) -> bool:
    """Token by token, since a wrong mask may touch only a few."""
    if found.shape != expected.shape or found.dtype != kind.dtype:
        return False
    rows = len(found) if found.ndim > 1 else 1
    errors = (found.detach() - expected.detach()).reshape(rows, -1).norm(dim=1)
    sizes = expected.detach().reshape(rows, -1).norm(dim=1)
    # What should be 0 is a difference of rounded terms. For a lone token, that is all there is.
    usual = sizes.mean() if tokens > 1 else max(kind.scale, 1) * (kind.heads * kind.width**2) ** 0.5
    return bool((errors <= rounding(kind.dtype) * (sizes + usual) / 2).all())
