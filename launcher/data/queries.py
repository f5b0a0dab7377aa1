"""A query with its passages. What other rows of the same query say of a passage holds too."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from launcher.data.cache import Examples, Part, Role


@dataclass(frozen=True)
class Row:
    query: Part | None
    """A reranker's passages hold their query."""
    positives: list[Part]
    negatives: list[Part]
    relevant: set[int]
    """The texts that are the query's positives, in this row or in any other."""

    @classmethod
    def of(cls, examples: Examples, index: int) -> "Row":
        parts = examples.parts(index)
        positives = [part for part in parts if part.role == Role.POSITIVE]
        own = {part.text for part in positives}
        others = examples.positives_of(parts[0].query) - own
        # A pair that is labelled both ways is learnt as often as it has each label.
        denied = set() if parts[0].is_labelled else others
        return cls(
            parts[0] if parts[0].role in (Role.QUERY, Role.LONE_QUERY) else None,
            positives,
            [part for part in parts if part.role == Role.NEGATIVE and part.text not in denied],
            own | others,
        )

    @property
    def passages(self) -> list[Part]:
        return self.positives + self.negatives

    @property
    def is_labelled(self) -> bool:
        return all(part.is_labelled for part in self.passages)

    @property
    def stands_alone(self) -> bool:
        """Whether only its own negatives count against it."""
        return not self.query or self.query.role == Role.LONE_QUERY

    def drawn(self, size: int, seed: int, step: int, index: int) -> list[Part]:
        """A positive, then negatives. A short list is not repeated: each would count twice."""
        if (len(self.positives) == 1 or self.is_labelled) and len(self.passages) <= size:
            return self.passages
        draw = np.random.RandomState([*divmod(seed, 2**32), step, index])
        if self.is_labelled:
            return [self.passages[n] for n in draw.permutation(len(self.passages))[:size]]
        negatives = draw.permutation(len(self.negatives))[: size - 1]
        positive = self.positives[draw.randint(len(self.positives))]
        return [positive, *(self.negatives[n] for n in negatives)]


@dataclass(frozen=True)
class Joined:
    """Held-out rows as one for each query, so that pairs are scored as lists are."""

    rows: list[Row]
    places: list[int]
    """For each example, which of these its query is."""
    weights: list[int]
    """For each example, 1 if it is its query's first row, as often as its source repeats that."""

    @classmethod
    def of(cls, examples: Examples) -> "Joined":
        everything = range(len(examples))
        first: dict[int, tuple[int, int]] = {}
        groups: list[list[Row]] = []
        places, weights = [], []
        for index, number in zip(everything, examples.numbers(everything).tolist(), strict=True):
            row = Row.of(examples, index)
            place, leading = first.setdefault(row.passages[0].query, (len(groups), number))
            groups += [[]] * (place == len(groups))
            groups[place].append(row)
            places.append(place)
            weights.append(int(number == leading))
        return cls(list(map(_joined, groups)), places, weights)


def has_negative(rows: Sequence[Row], groups: Sequence[list[Part]]) -> bool:
    """Whether a step that drew these groups holds a passage that counts against any query."""
    texts = {passage.text for group in groups for passage in group}
    return any(
        len(group) > 1 or row.is_labelled or not (row.stands_alone or texts <= row.relevant)
        for row, group in zip(rows, groups, strict=True)
    )


def _joined(rows: list[Row]) -> Row:
    first = rows[0]
    positives = _extended(first.positives, (one for row in rows for one in row.positives))
    negatives = _extended(first.negatives, (one for row in rows for one in row.negatives))
    return Row(first.query, positives, negatives, {passage.text for passage in positives})


def _extended(own: list[Part], more: Iterable[Part]) -> list[Part]:
    known = {passage.text for passage in own}
    return own + list({one.text: one for one in more if one.text not in known}.values())
