"""Turns FlagEmbedding's rows, and sentence-transformers' pairs and triplets, into one form."""

import json
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from launcher.config.task import Task
from launcher.data import columns as find_columns
from launcher.data.cells import BadRow, as_text, fold, listed

_NAMES = {
    "query": ("query", "anchor", "question"),
    "pos": ("pos", "positive", "positives", "answer"),
    "neg": ("neg", "negative", "negatives"),
    "pos_scores": ("pos_scores",),
    "neg_scores": ("neg_scores",),
    "prompt": ("prompt",),
}
_NUMBERED = re.compile(r"negative_\d+")


class Passage(NamedTuple):
    text: str
    score: float | None


class Query(NamedTuple):
    text: str
    instruction: str | None
    positives: list[Passage]
    negatives: list[Passage]


def parse(record: Any, columns: dict[str, str]) -> Query:
    names = find_columns.require(record, _NAMES, columns, ("query", "pos"))
    query = as_text(record[names["query"]], names["query"])
    positives, negatives = _passages(record, names, "pos"), _passages(record, names, "neg")
    if not query.strip() or not positives:
        raise BadRow(f'"{names["pos" if query.strip() else "query"]}" is empty.')
    label = next((key for key in record if fold(key) in ("label", "score")), None)
    if label and not negatives and record[label] not in (1, "1", None):
        raise BadRow(
            f'its "{label}" is {str(record[label])[:20]}, but every pair is trained as a match. '
            "Keep only the matching pairs, or give the others as negatives."
        )
    relevant = {passage.text for passage in positives}
    prompt = record[names["prompt"]] if "prompt" in names else ""
    return Query(
        query,
        as_text(prompt, "prompt") or None,
        positives,
        [passage for passage in negatives if passage.text not in relevant],
    )


def require_usable(row: Query, task: Task, path: Path) -> None:
    if not row.negatives and (task.type == "reranker" or stands_alone(path)):
        who = "a reranker" if task.type == "reranker" else "a file named no_in_batch_neg"
        raise BadRow(f"the row has no negative that differs from its positives; {who} needs one.")
    if task.distill and any(one.score is None for one in row.positives + row.negatives):
        raise BadRow('task.distill needs "pos_scores" and "neg_scores", which this row lacks.')


def stands_alone(path: Path) -> bool:
    """Whether a file holds classification rows, whose negatives are only their own."""
    names = [path.name.removesuffix(".gz").rpartition(".")[0], *path.parent.parts]
    return any(name.endswith("no_in_batch_neg") for name in names)


def content_hash(row: Query) -> int:
    """Of the query, so that a split never has the same one on both sides."""
    return xxhash.xxh3_64_intdigest(json.dumps(row.text).encode())


def is_header(names: Iterable[str], columns: dict[str, str]) -> bool:
    return find_columns.find(names, _NAMES, columns).keys() >= {"query", "pos"}


def unused(record: dict[str, Any], columns: dict[str, str], distill: bool) -> list[str]:
    """The columns that look as if they were meant to be trained on."""
    names = find_columns.find(record, _NAMES, columns)
    used = [name for part, name in names.items() if distill or "scores" not in part]
    return [
        key
        for key in record
        if key not in used and re.search("neg|^pos", fold(key)) and not _NUMBERED.match(fold(key))
    ]


def _passages(record: dict[str, Any], names: dict[str, str], part: str) -> list[Passage]:
    keys = [names[part]] if part in names else []
    if part == "neg" and not keys:
        keys = [key for key in record if _NUMBERED.fullmatch(fold(key)) and record[key] is not None]
    texts = [as_text(item, key) for key in keys for item in _items(record[key], str)]
    scores: list[float | None] = [None] * len(texts)
    if (key := names.get(f"{part}_scores")) and (given := _items(record[key], object)):
        scores = [_score(item, key) for item in given]
        if len(scores) != len(texts):
            raise BadRow(f'"{key}" has {len(scores)} scores for {len(texts)} passages.')
    return [Passage(text, score) for text, score in zip(texts, scores, strict=True) if text.strip()]


def _items(value: Any, kind: type) -> list[Any]:
    items = listed(value)
    spelt_out = isinstance(items, list) and all(isinstance(item, kind) for item in items)
    return items if isinstance(value, list) or spelt_out else [value] * (value != "")


def _score(value: Any, name: str) -> float:
    with suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(score := float(value)) and abs(score) < 1e38:
            return score
    raise BadRow(f'"{name}" must hold finite numbers, but has {repr(value)[:40]}.')
