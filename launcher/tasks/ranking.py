"""What bi-encoders and rerankers share: groups of passages, their loss, and ranking metrics."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from launcher.data.cache import Examples, Part, Role
from launcher.models.transfer import on_device


@dataclass(frozen=True)
class Row:
    query: Part | None
    """A reranker's passages hold their query."""
    positives: list[Part]
    negatives: list[Part]

    @classmethod
    def of(cls, examples: Examples, index: int) -> "Row":
        parts = examples.parts(index)
        return cls(
            parts[0] if parts[0].role != Role.POSITIVE else None,
            [part for part in parts if part.role == Role.POSITIVE],
            [part for part in parts if part.role == Role.NEGATIVE],
        )

    def drawn(self, size: int, seed: int, step: int, index: int) -> list[Part]:
        """A positive, then negatives. A short list is not repeated: each would count twice."""
        if len(self.positives) == 1 and len(self.negatives) < size:
            return self.positives + self.negatives
        draw = np.random.RandomState([*divmod(seed, 2**32), step, index])
        negatives = draw.permutation(len(self.negatives))[: size - 1]
        positive = self.positives[draw.randint(len(self.positives))]
        return [positive, *(self.negatives[n] for n in negatives)]


def in_groups(values: Sequence[Tensor]) -> Tensor:
    """One row for each group, in which the missing passages have no chance."""
    return pad_sequence(list(values), batch_first=True, padding_value=-math.inf)


def distillation(scores: Tensor, groups: Sequence[Sequence[Part]]) -> Tensor:
    """The cross-entropy between the teacher's softmax over each group and the model's."""
    teacher = in_groups([torch.tensor([part.score for part in group]) for group in groups])
    teacher = on_device(teacher, scores.device)
    return -(teacher.softmax(1) * scores.log_softmax(1).masked_fill(teacher.isinf(), 0)).sum(1)


def ranks(positives: Tensor, negatives: Tensor) -> list[int]:
    """Of the positives, from 1. They lose ties, or equal scores for all would be perfect."""
    ahead = (negatives >= positives.sort(descending=True).values[:, None]).sum(1)
    return [1 + n + count for n, count in enumerate(ahead.tolist())]


def metrics(queries: Sequence[Sequence[int]], names: Iterable[str]) -> dict[str, float]:
    """Means over the queries, each given by the ranks of its positives."""
    return {name: math.fsum(_metric(name, own) for own in queries) / len(queries) for name in names}


def _metric(name: str, ranks: Sequence[int]) -> float:
    if name == "mrr":
        return 1 / ranks[0]
    kind, cut = name.split("@")
    found = [rank for rank in ranks if rank <= int(cut)]
    if kind == "recall":
        return len(found) / len(ranks)
    return _gain(found) / _gain(range(1, min(len(ranks), int(cut)) + 1))


def _gain(ranks: Iterable[int]) -> float:
    return sum(1 / math.log2(rank + 1) for rank in ranks)
