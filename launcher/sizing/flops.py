"""The FLOPs that training needs: those of the matrix products, forward and backward, once."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class ModelFlops:
    per_token: float
    per_label: float
    """Of the output layer, which only labelled tokens pass through."""
    per_pair: dict[int | None, float]
    """Of a query and a key that it sees, in all the layers with each sliding window, or none."""
    causal: bool
    mixture: bool

    def of(self, sequences: Iterable[tuple[int, int]], labels: float) -> float:
        """Each sequence has the number of its last tokens that are computed, and its length."""
        total = labels * self.per_label
        for own, length in sequences:
            total += own * self.per_token + self._attention(length) - self._attention(length - own)
        return total

    def _attention(self, length: int) -> float:
        total = 0.0
        for window, flops in self.per_pair.items():
            seen = min(window or length, length)
            total += flops * (seen * length - self.causal * seen * (seen - 1) / 2)
        return total
