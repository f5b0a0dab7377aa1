"""Joins the clients' adapters, one layer at a time and in float64.

The exact update of a layer is `D = sum(p_k * B_k @ A_k)`. That is the product of the stacked
factors, and is never multiplied out.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from launcher.federated.factors import Factors

_NOISE = 1e-6
"""Below this share of the largest, a singular value is float32's rounding."""
_GROUP = 10
"""How many clients' factors are read at a time."""

Pair = tuple[Tensor, Tensor]
"""A and B."""


class Aggregate(NamedTuple):
    tensors: dict[str, Tensor]
    error: float | None
    """`|update - D| / |D|` in Frobenius' norm over all layers. Rotations have no such D."""


@dataclass(frozen=True)
class _Files:
    shares: list[tuple[Path, float]]
    device: torch.device

    def read(self, path: Path, *keys: str) -> list[Tensor]:
        # Opened for each layer: the pages of a hundred open files would all stay in memory.
        with safe_open(path, "pt") as file:
            return [file.get_tensor(key).to(self.device, torch.float64) for key in keys]

    def mean(self, key: str) -> Tensor:
        terms = (share * self.read(path, key)[0] for path, share in self.shares)
        return sum(terms, next(terms))

    def stacks(self, layer: Factors, first: int = 0) -> Iterator[Pair]:
        """The stacked factors of each group from that one on. Their products add up to D."""
        for start in range(first * _GROUP, len(self.shares), _GROUP):
            pairs = []
            for path, share in self.shares[start : start + _GROUP]:
                a, b = layer.matrices(*self.read(path, layer.a, layer.b))
                pairs.append((a, share * b))
            yield _stacked(*pairs)


def aggregate(
    shares: Mapping[Path, float],
    before: dict[str, Tensor],
    layers: list[Factors],
    by_svd: bool,
    device: torch.device,
    beat: Callable[[], None],
) -> Aggregate:
    """`shares` has the weight of each client's file, and `before` the adapter they started from."""
    files = _Files(list(shares.items()), device)
    tensors, missed, whole = {}, 0.0, 0.0

    def keep(key: str, value: Tensor) -> None:
        tensors[key] = value.to("cpu", before[key].dtype).contiguous()
        beat()

    for layer in layers:
        like = before[layer.a], before[layer.b]
        if by_svd:
            ours = _nearest(files, layer, layer.matrices(*like)[0].to(device, torch.float64))
        else:
            ours = layer.matrices(files.mean(layer.a), files.mean(layer.b))
        for key, value in layer.stored(*ours, like).items():
            keep(key, value)
        size = overlap = 0.0
        for number, stack in enumerate(files.stacks(layer)):
            overlap += _inner(ours, stack)
            later = sum(_inner(stack, other) for other in files.stacks(layer, number + 1))
            size += _inner(stack, stack) + 2 * later
            beat()
        whole += layer.scale**2 * size
        missed += layer.scale**2 * max(size - 2 * overlap + _inner(ours, ours), 0)

    for key in before.keys() - tensors.keys():
        keep(key, files.mean(key) if before[key].is_floating_point() else before[key])
    return Aggregate(tensors, math.sqrt(missed / (whole or 1)) if layers else None)


def _nearest(files: _Files, layer: Factors, old_a: Tensor) -> Pair:
    """The best approximation at `old_a`'s rank: A's rows are the right singular vectors."""
    stacks = files.stacks(layer)
    pair = next(stacks)
    for stack in stacks:
        pair = _narrowed(*_stacked(pair, stack))
    all_a, all_b = pair
    basis, core_a = torch.linalg.qr(all_a.mT)
    core = torch.linalg.qr(all_b, mode="r").R @ core_a.mT
    _, values, right = torch.linalg.svd(core, full_matrices=False)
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


def _stacked(*pairs: Pair) -> Pair:
    return torch.cat([a for a, _ in pairs], 1), torch.cat([b for _, b in pairs], 2)


def _narrowed(a: Tensor, b: Tensor) -> Pair:
    """The same product, by factors that are no wider than the layer: more clients add nothing."""
    if a.shape[1] <= min(a.shape[2], b.shape[1]):
        return a, b
    if a.shape[2] < b.shape[1]:
        basis, core = torch.linalg.qr(a)
        return core, b @ basis
    basis, core = torch.linalg.qr(b.mT)
    return basis.mT @ a, core.mT


def _inner(first: Pair, second: Pair) -> float:
    """Frobenius' inner product of two `B @ A`, from their factors."""
    return float(((first[0] @ second[0].mT) * (first[1].mT @ second[1])).sum())
