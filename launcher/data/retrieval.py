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
from launcher.data import meanings
from launcher.data.cells import (
    BadRow,
    UnknownColumns,
    as_text,
    fold,
    is_blank,
    listed,
    number,
    truth,
)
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
_LABELLED = _NAMES | {
    "pos": (*_NAMES["pos"], *_UNLABELLED, "doc", "docs", "response"),
    "label": ("label", "labels", "relevant", "is_relevant", "clicked", "click"),
}
_NO_NEGATIVE = "the row has no negative that differs from its positives"
_RANKS = "pos_ranks"
_PASSAGES = re.compile("neg|^pos")


class Passage(NamedTuple):
    text: str
    score: float | None


class Query(NamedTuple):
    text: str
    instruction: str | None
    positives: list[Passage]
    negatives: list[Passage]


class Labelled(Query):
    """Its passages were labelled 1 and 0. It may lack either kind."""


class Retrieved(Query):
    """Its negatives are a retriever's top passages, in that order."""

    ranks: list[int]
    """Of its positives and then its negatives, from 1. 0 for a positive that was not among them."""


def parse(
    value: Any, columns: dict[str, str], ledger: Ledger | None = None, reranks: bool = False
) -> Query:
    """Only a reranker reads labels and ranks."""
    ledger = ledger or Ledger()
    record = ledger.open(value, columns)
    if reranks and (names := _labelled_names(record, columns)):
        return _labelled(record, names, columns, ledger)
    names = find_columns.require(record, _NAMES, columns, ("query", "pos"))
    query = as_text(record[names["query"]], names["query"])
    positives, negatives = _passages(record, names, "pos"), _passages(record, names, "neg")
    if not query.strip() or not positives:
        raise BadRow(f'"{names["pos" if query.strip() else "query"]}" is empty.')
    relevant = {text_hash(passage.text) for passage in positives}
    prompt = record[names["prompt"]] if "prompt" in names else ""
    row = Query(
        query,
        as_text(prompt, "prompt") or None,
        positives,
        [passage for passage in negatives if text_hash(passage.text) not in relevant],
    )
    if reranks and not is_blank(record.get(_RANKS)):
        row, names = _retrieved(row, record[_RANKS]), names | {_RANKS: _RANKS}
    if len(names) < len(record):
        _leave(record, names, row, columns, ledger)
    return row


def text_hash(text: str) -> int:
    """Texts are the same if they differ only in white space."""
    return xxhash.xxh3_64_intdigest(" ".join(text.split()).encode())


def _labelled_names(keys: Iterable[str], columns: dict[str, str]) -> dict[str, str]:
    """Nothing unless these are a query with labelled passages, and no negatives apart."""
    keys = [key for key in keys if not isinstance(keys, dict) or not is_blank(keys[key])]
    names = find_columns.find(keys, _LABELLED, columns)
    is_whole = {"query", "pos", "label"} <= names.keys()
    return names if is_whole and "neg" not in names and not _numbered(keys) else {}


def _labelled(
    record: dict[str, Any], names: dict[str, str], columns: dict[str, str], ledger: Ledger
) -> Labelled:
    passage, label = names["pos"], names["label"]
    texts = [as_text(item, passage) for item in _items(record[passage], str)]
    cells = _items(record[label], object)
    if odd := [cell for cell in cells if truth(cell) is None]:
        raise BadRow(
            f'"{label}" must be 0 or 1, but is {repr(odd[0])[:40]}. data.transform can map grades.'
        )
    if len(cells) != len(texts):
        raise BadRow(f'"{label}" has {len(cells)} labels for {len(texts)} passages.')
    pairs = [(text, truth(cell)) for text, cell in zip(texts, cells, strict=True) if text.strip()]
    query = as_text(record[names["query"]], names["query"])
    if not (pairs and query.strip()):
        raise BadRow(f'"{passage if query.strip() else names["query"]}" is empty.')
    good, bad = ([Passage(t, None) for t, own in pairs if own == one] for one in (True, False))
    prompt = as_text(record[names["prompt"]], "prompt") if "prompt" in names else None
    row = Labelled(query, prompt, good, bad)
    # The label says what a score or a grade beside it would.
    rest = {k: v for k, v in record.items() if not meanings.of_name(k) & {"score", "relevance"}}
    ledger.unused.update(record.keys() - rest.keys() - set(names.values()))
    _leave(rest, names, row, columns, ledger)
    return row


def _retrieved(row: Query, cell: Any) -> Retrieved:
    given = [0 if item is None else number(item) for item in _items(cell, object)]
    count = len(row.negatives) + sum(map(bool, given))
    taken = {rank for rank in given if rank in range(1, count + 1)}
    if len(given) != len(row.positives) or len(taken) + given.count(0) != len(given):
        raise BadRow(f'"{_RANKS}" needs a rank or null for each positive, with none twice.')
    if count >= 2**15:
        raise BadRow(f"the row has {count:,} candidates, and may have {2**15 - 1:,}.")
    retrieved = Retrieved(*row)
    retrieved.ranks = [int(rank or 0) for rank in given]
    retrieved.ranks += [rank for rank in range(1, count + 1) if rank not in taken]
    return retrieved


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


def require_negative(row: Query, stands_alone: bool) -> None:
    if not row.negatives and stands_alone:
        raise BadRow(f"{_NO_NEGATIVE}; a file named no_in_batch_neg needs one.")
    if not row.negatives:
        raise UnknownColumns(
            f"{_NO_NEGATIVE}; a reranker needs one. To have them found, set task.mine.model to a "
            'retriever. Or give rows with a "label" of 0 or 1.'
        )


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
    names = list(names)
    is_pair = find_columns.find(names, _NAMES, columns).keys() >= {"query", "pos"}
    return is_pair or bool(_labelled_names(names, columns))


def has_labels(record: dict[str, Any]) -> bool:
    return bool(_labelled_names(record, {}))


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


def _numbered(record: Iterable[str]) -> list[str]:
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
