"""Rows of a text, or of a pair of texts, with a label; and the head that those labels call for."""

import json
import unicodedata
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import xxhash

from launcher.artifacts.heads import ClassifierHead, Problem
from launcher.data import columns as find_columns
from launcher.data import meanings
from launcher.data.cells import BadRow, UnknownColumns, as_text, fold, listed, number, shown
from launcher.data.ledger import Ledger

MOST_LABELS = 10_000
_NAMES = {
    "text": (
        *("text", "sentence1", "premise", "question1", "text1", "text_a", "question", "query"),
        *("sentence", "content", "review", "comment", "comment_text", "tweet", "document"),
        *("instruction", "prompt"),
    ),
    "text_pair": (
        *("text_pair", "sentence2", "hypothesis", "question2", "text2", "text_b", "sentence"),
        "passage",
    ),
    "label": (
        *("label", "labels", "target", "class", "category", "sentiment", "intent", "emotion"),
        *("topic", "tags", "label_text", "score", "rating"),
    ),
}


class LabelledText(NamedTuple):
    text: list[str]
    """One, or a pair."""
    label: str | list[str]
    """As it is written."""


def is_header(names: Collection[str], columns: dict[str, str]) -> bool:
    return find_columns.find(names, _NAMES, columns).keys() >= {"text", "label"}


def texts_of(record: dict[str, Any], columns: dict[str, str]) -> dict[str, str]:
    """By column. A pair whose second text is empty is a single text."""
    names = find_columns.require(record, _NAMES, columns, ["text"])
    own = [names[part] for part in ("text", "text_pair") if part in names]
    texts = {name: as_text(record[name], name) for name in own}
    if not texts[own[0]].strip():
        raise BadRow(f'"{own[0]}" is empty.')
    return {name: text for name, text in texts.items() if text.strip()}


def parse(value: Any, columns: dict[str, str], ledger: Ledger | None = None) -> LabelledText:
    ledger = ledger or Ledger()
    record = ledger.open(value, columns)
    # By all of its columns, so that a missing label is not replaced by another column's.
    names = find_columns.find(record, _NAMES, columns)
    find_columns.require(record, _NAMES, columns, ["text", "label"])
    texts, name = texts_of(record, names), names["label"]
    left = {key: cell for key, cell in record.items() if key not in names.values()}
    ledger.unused.update(left)
    for key, cell in left.items():
        meaning = meanings.of(key, cell, "text", [*texts.values()])
        if meaning in ("media", "weight"):
            ledger.leave({key: cell}, "text", [], columns, {})
        elif meaning == "input" and "text_pair" not in names:
            ledger.warnings[key] = f"To show it to the model, set data.columns.text_pair to {key}."
    if isinstance(cell := listed(record[name]), list):
        return LabelledText([*texts.values()], [_name(one, name) for one in cell])
    return LabelledText([*texts.values()], _name(cell, name))


def content_hash(row: LabelledText) -> int:
    return xxhash.xxh3_64_intdigest(json.dumps([row.text, key_of(row.label)]).encode())


def _name(cell: Any, column: str) -> str:
    if not (text := as_text(cell, column).strip()) or fold(text) == "nan":
        raise BadRow(f'"{column}" is empty, so the row has no label.')
    return text


def key_of(label: Any) -> Any:
    """Labels are the same whatever their letter case and spacing, and so are 1 and 1.0."""
    if isinstance(label, list):
        return [key_of(one) for one in label]
    amount = number(label)
    words = unicodedata.normalize("NFKC", label).casefold().split()
    return " ".join(words) if amount is None else f"{amount:.17g}"


class Census:
    """What the training rows' labels are."""

    def __init__(self, labels: Iterable[str | list[str]]) -> None:
        self._names: dict[str, str] = {}
        self._sizes = set[int | None]()
        self._count, self._numbers, self._are_whole = 0, 0, True
        for label in labels:
            self._sizes.add(len(label) if isinstance(label, list) else None)
            for one in label if isinstance(label, list) else [label]:
                amount = number(one)
                self._count, self._numbers = self._count + 1, self._numbers + (amount is not None)
                self._are_whole &= amount is None or amount.is_integer()
                if len(self._names) <= MOST_LABELS:
                    key = key_of(one)
                    name = one if amount is None or not amount.is_integer() else key
                    self._names[key] = min(self._names.get(key, name), name)

    @property
    def problem(self) -> Problem:
        if self._sizes - {None}:
            return "multi_label"
        # A word among fractions is a mistake, but a fraction among words may be a version.
        is_amount = not self._are_whole and self._numbers > self._count - self._numbers
        return "regression" if is_amount else "single_label"

    @property
    def marks(self) -> int | None:
        """If each row's list has a 0 or 1 for every label, their number."""
        [size, *others] = self._sizes or [None]
        return size if size and size > 1 and not others and self._names.keys() <= {*"01"} else None

    @property
    def names(self) -> list[str]:
        """In the order of numbers, or of the alphabet."""
        if self.marks:
            return [str(place) for place in range(self.marks)]
        keys = sorted(self._names, key=float if self._numbers == self._count else str)
        return [self._names[key] for key in keys]


class LabelTargets:
    """Turns labels into the numbers of a head's outputs, or for a regression into their value."""

    UNKNOWN = -1

    def __init__(self, head: ClassifierHead) -> None:
        self._problem, self._marks, names = head.problem, head.from_marks, head.labels
        self._size = len(names)
        self._numbers = {key_of(name): place for place, name in enumerate(names)}
        if not any(number(name) is not None for name in names):  # Rows may count them from 0.
            self._numbers |= {str(place): place for place in range(len(names))}

    def of(self, label: str | list[str]) -> list[float]:
        if isinstance(label, list) and self._problem != "multi_label":
            raise UnknownColumns(f"the label is a list, but the problem is {self._problem}.")
        if self._problem == "regression":
            if (amount := number(label)) is None or abs(amount) > 1e18:
                raise BadRow(f"the label {shown([str(label)])} is no number that can be trained.")
            return [amount]
        keys = key_of(label if isinstance(label, list) else [label])
        if self._marks and len(keys) == self._size and set(keys) <= {"0", "1"}:
            return [place for place, key in enumerate(keys) if key == "1"]
        return sorted({self._numbers.get(key, self.UNKNOWN) for key in keys})

    def unknown(self, label: str | list[str]) -> list[str]:
        """Raises `BadRow`, as `of` does."""
        if self.UNKNOWN not in self.of(label) or self._problem == "regression":
            return []
        names = label if isinstance(label, list) else [label]
        return [name for name in names if key_of(name) not in self._numbers]
