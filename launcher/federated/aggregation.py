"""Joins the clients' adapters, one layer at a time and in float64.

The exact update of a layer is `D = sum(p_k * B_k @ A_k)`. That is the product of the stacked
factors, which is all that is ever held of it.
"""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from launcher.federated.factors import Factors

_NOISE = 1e-6
"""Below this share of the largest, a singular value is float32's rounding."""
_BLOCK = 256


class Aggregate(NamedTuple):
    tensors: dict[str, Tensor]
    error: float | None
    """`|update - D| / |D|` in Frobenius' norm over all layers. Rotations have no such D."""


def aggregate(
    shares: Mapping[Path, float],
    before: dict[str, Tensor],
    layers: list[Factors],
    by_svd: bool,
    device: torch.device,
    beat: Callable[[], None],
) -> Aggregate:
    """`shares` has the weight of each client's file, and `before` the adapter they started from."""

    def read(path: Path, *keys: str) -> list[Tensor]:
        # Opened for each layer: the pages of a hundred open files would all stay in memory.
        with safe_open(path, "pt") as file:
            return [file.get_tensor(key).to(device, torch.float64) for key in keys]

    tensors, missed, whole = {}, 0.0, 0.0

    def keep(key: str, value: Tensor) -> None:
        tensors[key] = value.to("cpu", before[key].dtype).contiguous()
        beat()

    for layer in layers:
        like = before[layer.a], before[layer.b]
        old_a, old_b = layer.matrices(*like)
        experts, rank, inputs = old_a.shape
        all_a = torch.empty(experts, rank * len(shares), inputs, dtype=torch.float64, device=device)
        all_b = all_a.new_empty(experts, old_b.shape[1], rank * len(shares))
        a, b, width = all_a.new_zeros(old_a.shape), all_a.new_zeros(old_b.shape), 0
        for path, share in shares.items():
            own_a, own_b = layer.matrices(*read(path, layer.a, layer.b))
            own = slice(width, width := width + own_a.shape[1])
            all_a[:, own], all_b[:, :, own] = own_a, share * own_b
            if not by_svd:
                a += share * own_a
                b += share * own_b
        all_a, all_b = all_a[:, :width], all_b[:, :, :width]
        if by_svd:
            a, b = _nearest(all_a, all_b, old_a.to(all_a))
        for key, value in layer.stored(a, b, like).items():
            keep(key, value)
        exact, ours = (all_a, all_b), (a, b)
        size = _inner(exact, exact)
        whole += layer.scale**2 * size
        missed += layer.scale**2 * max(size - 2 * _inner(ours, exact) + _inner(ours, ours), 0)

    for key in before.keys() - tensors.keys():
        if not before[key].is_floating_point():
            tensors[key] = before[key]
            continue
        mean = torch.zeros_like(before[key], dtype=torch.float64, device=device)
        for path, share in shares.items():
            mean += share * read(path, key)[0]
        keep(key, mean)
    return Aggregate(tensors, math.sqrt(missed / (whole or 1)) if layers else None)


def _nearest(all_a: Tensor, all_b: Tensor, old_a: Tensor) -> tuple[Tensor, Tensor]:
    """The best approximation at `old_a`'s rank: A's rows are the right singular vectors."""
    basis, core_a = torch.linalg.qr(all_a.mT)
    core_b = torch.linalg.qr(all_b, mode="r").R
    _, values, right = torch.linalg.svd(core_b @ core_a.mT, full_matrices=False)
    rank = min(old_a.shape[1], values.shape[1])
    vectors = right[:, :rank] @ basis.mT
    # A singular vector's sign is the library's whim, so its largest entry is made positive.
    vectors *= vectors.gather(2, vectors.abs().argmax(2, keepdim=True)).sign()
    # Where D has nothing, the vector is arbitrary. With A's old row, the component can still learn.
    real = (values[:, :rank] > _NOISE * values[:, :1])[:, :, None]
    a, b = old_a.clone(), all_b.new_zeros(*all_b.shape[:2], old_a.shape[1])
    a[:, :rank] = torch.where(real, vectors, old_a[:, :rank])
    b[:, :, :rank] = all_b @ (all_a @ (vectors * real).mT)
    return a, b


def _inner(first: tuple[Tensor, Tensor], second: tuple[Tensor, Tensor]) -> float:
    """Frobenius' inner product of two `B @ A`, from their factors."""
    blocks = zip(first[0].split(_BLOCK, 1), first[1].split(_BLOCK, 2), strict=True)
    return sum(float(((a @ second[0].mT) * (b.mT @ second[1])).sum()) for a, b in blocks)
