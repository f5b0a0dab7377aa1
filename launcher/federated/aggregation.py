"""Joins the clients' adapters, one layer at a time and in float64.

The exact update of a layer is `D = sum(p_k * B_k @ A_k)`. Each client's factors are read once.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from launcher.federated.exact_update import ExactUpdate, Pair
from launcher.federated.factors import Factors
from launcher.migrations.text_only import Renaming

_NOISE = 1e-6
"""Below this share of the largest, a singular value is float32's rounding."""


class Aggregate(NamedTuple):
    tensors: dict[str, Tensor]
    error: float | None
    """`|update - D| / |D|` in Frobenius' norm over all layers. Rotations have no such D."""


@dataclass(frozen=True)
class _Files:
    shares: Mapping[Path, float]
    device: torch.device
    heartbeat: Callable[[], None]
    renaming: Renaming

    def read(self, *keys: str) -> Iterator[tuple[float, list[Tensor]]]:
        """Each client's share, and these of its tensors."""
        for number, (path, share) in enumerate(self.shares.items()):
            if number % 10 == 0:
                self.heartbeat()
            # Opened for each layer: the pages of a hundred open files would all stay in memory.
            with safe_open(path, "pt") as file:
                # Some clients of a round may have been trained by an earlier release.
                known = file.keys()
                former = {} if keys[0] in known else self.renaming.keys(known)
                stored = (file.get_tensor(former.get(key, key)) for key in keys)
                tensors = [one.to(self.device, torch.float64) for one in stored]
            yield share, tensors

    def mean(self, key: str) -> Tensor:
        terms = (share * tensor for share, (tensor,) in self.read(key))
        return sum(terms, next(terms))


def aggregate(
    shares: Mapping[Path, float],
    before: dict[str, Tensor],
    layers: list[Factors],
    by_svd: bool,
    device: torch.device,
    heartbeat: Callable[[], None],
    renaming: Renaming | None = None,
) -> Aggregate:
    """`shares` has the weight of each client's file, and `before` the adapter they started from."""
    files = _Files(shares, device, heartbeat, renaming or Renaming())
    tensors, missed, whole = {}, 0.0, 0.0

    def keep(key: str, value: Tensor) -> None:
        tensors[key] = value.to("cpu", before[key].dtype).contiguous()

    for layer in layers:
        like = before[layer.a], before[layer.b]
        old_a, old_b = (factor.to(device, torch.float64) for factor in layer.matrices(*like))
        exact, ours = ExactUpdate(), (torch.zeros_like(old_a), torch.zeros_like(old_b))
        for share, stored in files.read(layer.a, layer.b):
            a, b = layer.matrices(*stored)
            exact.add(a, share * b)
            if not by_svd:
                ours = ours[0] + share * a, ours[1] + share * b
        if by_svd:
            ours = _nearest(exact, old_a, old_b)
        for key, value in layer.stored(*ours, like).items():
            keep(key, value)
        size, distance = exact.squared_norms(ours)
        whole += layer.scale**2 * size
        missed += layer.scale**2 * distance

    for key in before.keys() - tensors.keys():
        keep(key, files.mean(key) if before[key].is_floating_point() else before[key])
    return Aggregate(tensors, math.sqrt(missed / (whole or 1)) if layers else None)


def _nearest(exact: ExactUpdate, old_a: Tensor, old_b: Tensor) -> Pair:
    """The best approximation at the old rank: A's rows are the right singular vectors."""
    values, vectors = exact.singular(old_a.shape[1])
    rank = values.shape[1]
    # A singular vector's sign is the library's whim, so its largest entry is made positive.
    vectors *= vectors.gather(2, vectors.abs().argmax(2, keepdim=True)).sign()
    # Where D has nothing, the vector is arbitrary. With A's old row, the component can still learn.
    real = (values > _NOISE * values[:, :1])[:, :, None]
    a, b = old_a.clone(), torch.zeros_like(old_b)
    a[:, :rank] = torch.where(real, vectors, old_a[:, :rank])
    b[:, :, :rank] = exact.times((vectors * real).mT)
    return a, b
