"""What a corpus does to each query's ranks and loss, gathered chunk by chunk."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

_QUERIES_AT_ONCE = 512


class CorpusRivals:
    """A positive's rank needs only the count of passages that reach it, so none is kept."""

    def __init__(
        self,
        vectors: Tensor,
        queries: list[int],
        positives: Sequence[list[int]],
        dimension: int,
        loss_dimensions: list[int],
        comparable: Callable[[Tensor], Tensor],
        temperature: float,
    ) -> None:
        """`queries` and each one's `positives` are rows of `vectors`."""
        self._dimension, self._comparable, self._temperature = dimension, comparable, temperature
        self._queries = {n: comparable(vectors[queries, :n]) for n in (dimension, *loss_dimensions)}
        passages = comparable(vectors[:, :dimension])
        pairs = zip(self._queries[dimension], positives, strict=True)
        best_first = [(passages[own] @ query).sort(descending=True).values for query, own in pairs]
        self._bars = pad_sequence(best_first, batch_first=True, padding_value=math.inf)
        self._counts = list(map(len, positives))
        self._ahead = torch.zeros_like(self._bars, dtype=torch.long)
        self.masses = {n: vectors.new_full((len(queries),), -math.inf) for n in loss_dimensions}
        """By dimension, the log-sum-exp of each query's scores."""
        self.sizes, self._size = [0] * len(queries), 0

    def add(self, vectors: Tensor) -> None:
        self._size += len(vectors)
        for dimension, queries in self._queries.items():
            passages = self._comparable(vectors[:, :dimension]).T
            for start in range(0, len(queries), _QUERIES_AT_ONCE):
                block = slice(start, start + _QUERIES_AT_ONCE)
                scores = queries[block] @ passages
                for n in range(max(self._counts[block]) if dimension == self._dimension else 0):
                    self._ahead[block, n] += (scores >= self._bars[block, n, None]).sum(1)
                if (mass := self.masses.get(dimension)) is not None:
                    mass[block] = mass[block].logaddexp((scores / self._temperature).logsumexp(1))

    def spare(self, stands_alone: list[bool]) -> None:
        """After the last chunk. These queries meet only their own passages."""
        self.sizes = [0 if alone else self._size for alone in stands_alone]
        for mass in self.masses.values():
            mass[torch.tensor(stands_alone, device=mass.device)] = -math.inf
        self._ahead = self._ahead.cpu() * ~torch.tensor(stands_alone)[:, None]

    def ranks(self, query: int, among_own: list[int]) -> list[int]:
        ahead = self._ahead[query].tolist()
        return [rank + count for rank, count in zip(among_own, ahead, strict=False)]
