"""Turns FlagEmbedding's rows, and sentence-transformers' pairs and triplets, into one form."""

import json
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from launcher.data import columns as find_columns
from launcher.data.cells import BadRow, as_text, fold, is_blank, listed
from launcher.data.ledger import Ledger, left_over

_NAMES = {
    "query": ("query", "anchor", "question"),
    "pos": ("pos", "positive", "positives", "answer"),
    "neg": ("neg", "negative", "negatives"),
    "pos_scores": ("pos_scores",),
    "neg_scores": ("neg_scores",),
    "prompt": ("prompt",),
}
_KNOWN = {name for names in _NAMES.values() for name in names}
_NUMBERED = re.compile(r"negative_\d+")
_ASKING = ("query", "prompt")
_UNLABELLED = ("text", "texts", "passage", "passages", "document", "documents")
_PASSAGES = re.compile("neg|^pos")


class Passage(NamedTuple):
    text: str
    score: float | None


class Query(NamedTuple):
    text: str
    instruction: str | None
    positives: list[Passage]
    negatives: list[Passage]


def parse(value: Any, columns: dict[str, str], ledger: Ledger | None = None) -> Query:
    ledger = ledger or Ledger()
    record = ledger.open(value, columns)
    names = find_columns.require(record, _NAMES, columns, ("query", "pos"))
    query = as_text(record[names["query"]], names["query"])
    positives, negatives = _passages(record, names, "pos"), _passages(record, names, "neg")
    if not query.strip() or not positives:
        raise BadRow(f'"{names["pos" if query.strip() else "query"]}" is empty.')
    relevant = {passage.text for passage in positives}
    prompt = record[names["prompt"]] if "prompt" in names else ""
    row = Query(
        query,
        as_text(prompt, "prompt") or None,
        positives,
        [passage for passage in negatives if passage.text not in relevant],
    )
    if len(names) < len(record):
        _leave(record, names, row, columns, ledger)
    return row


class Search(NamedTuple):
    """A row to embed or score. It may lack its query or its passages."""

    names: dict[str, str]
    """The columns of its query and its instruction."""
    query: str | None
    instruction: str | None
    passages: dict[str, str | list[str]]
    """By column, and as there: one text, or a list."""


def parse_search(record: dict[str, Any], columns: dict[str, str]) -> Search:
    filled = {name: cell for name, cell in record.items() if cell is not None}
    names = find_columns.find(filled, _NAMES, columns)
    asked = {part: names[part] for part in _ASKING if part in names}
    offered = [names[part] for part in ("pos", "neg") if part in names] + _numbered(filled)
    offered += [
        n for n in filled if fold(n) in _UNLABELLED and n not in (*offered, *asked.values())
    ]
    passages: dict[str, str | list[str]] = {}
    for name in offered:
        items = _items(filled[name], str)
        is_one = items in ([], [filled[name]]) and not isinstance(filled[name], list)
        texts = [as_text(item, name) for item in ([filled[name]] if is_one else items)]
        passages[name] = texts[0] if is_one else texts
    query, prompt = (as_text(filled[asked[p]], asked[p]) if p in asked else None for p in _ASKING)
    return Search(asked, query, prompt or None, passages)


def require_negative(row: Query, who: str) -> None:
    if not row.negatives:
        raise BadRow(f"the row has no negative that differs from its positives; {who} needs one.")


def require_scores(row: Query) -> None:
    if any(one.score is None for one in row.positives + row.negatives):
        raise BadRow('task.distill needs "pos_scores" and "neg_scores", which this row lacks.')


def stands_alone(path: Path) -> bool:
    """Whether a file holds classification rows, whose negatives are only their own."""
    names = [path.name.removesuffix(".gz").rpartition(".")[0], *path.parent.parts]
    return any(name.endswith("no_in_batch_neg") for name in names)


def content_hash(row: Query) -> int:
    """Of the query, so that the same one is never in both splits."""
    return xxhash.xxh3_64_intdigest(json.dumps(row.text).encode())


def is_header(names: Iterable[str], columns: dict[str, str]) -> bool:
    return find_columns.find(names, _NAMES, columns).keys() >= {"query", "pos"}


def leave_scores(record: dict[str, Any], columns: dict[str, str], ledger: Ledger) -> None:
    """A teacher's scores are always read, but only distillation uses them."""
    for part, name in find_columns.find(ledger.open(record, columns), _NAMES, columns).items():
        if part.endswith("_scores") and not is_blank(record[name]):
            ledger.unused.add(name)
            ledger.warnings[name] = "To learn from it, set task.distill."


def _leave(
    record: dict[str, Any],
    names: dict[str, str],
    row: Query,
    columns: dict[str, str],
    ledger: Ledger,
) -> None:
    used = [*names.values(), *([] if "neg" in names else _numbered(record))]
    left = left_over(record, used, _KNOWN)
    texts = [row.text, *(passage.text for passage in row.positives + row.negatives)]
    # In rows of a question, its context and a short answer, the context is what to retrieve.
    free = {"input": {"pos": ""}} if fold(names["pos"]) == "answer" else {}
    free |= {} if row.instruction else {"instruction": {"prompt": ""}}
    ledger.leave(left, "retrieval", texts, columns, free, bool(row.negatives))
    ledger.warnings |= {name: "See data.columns." for name in left if _PASSAGES.search(fold(name))}


def _numbered(record: dict[str, Any]) -> list[str]:
    return [key for key in record if _NUMBERED.fullmatch(fold(key))]


def _passages(record: dict[str, Any], names: dict[str, str], part: str) -> list[Passage]:
    keys = [names[part]] if part in names else []
    if part == "neg" and not keys:
        keys = [key for key in _numbered(record) if record[key] is not None]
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
