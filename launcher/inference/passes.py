"""Results that take one pass of the model, in batches of like length."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from launcher.data.cache import Part
from launcher.inference.predictor import SequenceResult

if TYPE_CHECKING:
    from torch import Tensor

TOKENS_AT_ONCE = 8192


@dataclass(frozen=True)
class SortedPasses:
    parts: Sequence[Part]
    forward: Callable[[Sequence[Part]], "Tensor"]
    rows: int
    tokens: int = TOKENS_AT_ONCE
    meaning: Callable[[Any], Any] | None = None
    """Turns a sequence's numbers into its result."""

    def batches(self) -> Iterator[list[int]]:
        lengths = [len(part.ids) for part in self.parts]
        order, start = sorted(range(len(lengths)), key=lambda n: -lengths[n]), 0
        while start < len(order):
            size = max(1, min(self.rows, self.tokens // lengths[order[start]]))
            yield order[start : (start := start + size)]

    def results(self, batch: list[int]) -> list[SequenceResult]:
        values = self.forward([self.parts[number] for number in batch]).float().cpu().numpy()
        # With the few digits that tell a float32 from its neighbours.
        short = (one.astype(str).astype(float).tolist() for one in values)
        return [SequenceResult(self.meaning(one) if self.meaning else one) for one in short]
