"""What bi-encoders and rerankers share: groups of passages, their loss, and ranking metrics."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from launcher.data.cache import Part
from launcher.data.queries import Joined
from launcher.models.transfer import on_device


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


def of_queries(ranks: Sequence[Sequence[float]], names: Iterable[str]) -> dict[str, Tensor]:
    """From the ranks of each one's positives. A query without any has NaN."""
    return {
        name: torch.tensor(
            [_metric(name, own) if own else math.nan for own in ranks], dtype=torch.float64
        )
        for name in names
    }


def parts(joined: Joined, figures: dict[str, Tensor]) -> dict[str, Tensor]:
    """Each example's part of the queries' figures. A metric is the mean of those that have it."""
    weights, found = torch.tensor(joined.weights), {}
    for name, values in figures.items():
        own = values.cpu().double()[joined.places]
        counted = weights * (~own.isnan() if name != "loss" else 1)
        if total := int(counted.sum()):
            found[name] = own.masked_fill(counted == 0, 0) * (int(weights.sum()) / total)
    return found


def by_query(joined: Joined, values: Tensor) -> list[float | None]:
    own = zip(values[joined.places].tolist(), joined.weights, strict=True)
    return [value if weight and not math.isnan(value) else None for value, weight in own]


def _metric(name: str, ranks: Sequence[float]) -> float:
    if name == "mrr":
        return 1 / ranks[0]
    kind, cut = name.split("@")
    found = [rank for rank in ranks if rank <= int(cut)]
    if kind == "recall":
        return len(found) / len(ranks)
    return _gain(found) / _gain(range(1, min(len(ranks), int(cut)) + 1))


def _gain(ranks: Iterable[float]) -> float:
    return sum(1 / math.log2(rank + 1) for rank in ranks)


def of_pairs(margins: Tensor, sizes: Tensor) -> dict[str, Tensor]:
    """A margin within the rounding error of values of these `sizes` is a tie, and counts half."""
    right = (margins > 0).double().masked_fill(margins.abs() <= 1e-5 * sizes, 0.5)
    return {"accuracy": right, "margin": margins}
