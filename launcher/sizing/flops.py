"""The FLOPs that training needs: those of the matrix products, forward and backward, once."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class ModelFlops:
    per_token: float
    per_label: float
    """Of the output layer, which only labelled tokens pass through."""
    per_pair: float
    """Of a query and a key that it sees, in one layer."""
    windows: dict[int | None, int]
    """How many attention layers have each sliding window, or none."""
    causal: bool
    mixture: bool

    def of(self, sequences: Iterable[tuple[int, int]], labels: float) -> float:
        """Each sequence has the number of its last tokens that are computed, and its length."""
        total = labels * self.per_label
        for own, length in sequences:
            pairs = self._pairs(length) - self._pairs(length - own)
            total += own * self.per_token + pairs * self.per_pair
        return total

    def _pairs(self, length: int) -> float:
        total = 0.0
        for window, layers in self.windows.items():
            seen = min(window or length, length)
            total += layers * (seen * length - self.causal * seen * (seen - 1) / 2)
        return total
