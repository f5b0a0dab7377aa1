"""A folder in BEIR's layout, whose judgments are joined with their texts into ordinary rows.

corpus.jsonl      _id, title, text
queries.jsonl     _id, text
qrels/SPLIT.tsv   query-id, corpus-id, score
"""

import json
from collections.abc import Iterator
from pathlib import Path

import xxhash

from launcher import atomic, manifest
from launcher.config.data import Source, judged_splits
from launcher.data import formats, passages
from launcher.data.cells import BadRow, as_object, fold, number
from launcher.errors import InputError, did_you_mean
from launcher.privacy import Readers

_COLUMNS = ("query-id", "corpus-id", "score")
_IN_A_ROW = 100
"""Passages of each kind. Further positives go into further rows of the same query."""

_Judgments = dict[str, dict[str, tuple[bool, int]]]
"""By query and passage: whether it is relevant, and the line that says so."""


def resolved(source: Source, used_for: str, cache: Path) -> Source:
    """A source of plain files in the place of a BEIR folder. Any other is left as it is."""
    if not (splits := judged_splits(source)):
        return source
    folder = Path(source.path)
    if used_for == "corpus":
        return Source(path=str(folder / "corpus.jsonl"))
    name, bracket, rest = (source.split or "").partition("[")
    usual = ("train",) if used_for == "train" else ("dev", "test")
    name = name.strip() or next((one for one in usual if one in splits), usual[-1])
    if name not in splits:
        raise InputError(
            f'data.{used_for}: {folder} has no judgments "{name}", only {", ".join(splits)}.'
            f"{did_you_mean(name, splits)} Choose with {{path: ..., split: NAME}}."
        )
    try:
        rows = _joined(folder, name, cache)
    except OSError as error:
        raise InputError(f"data.{used_for}: {error.filename}: {error.strerror}.") from None
    changes: dict[str, object]
    changes = {"path": str(rows), "split": f"train[{rest}" if bracket else None, "columns": {}}
    return source.model_copy(update=changes)


def _joined(folder: Path, split: str, cache: Path) -> Path:
    qrels = folder / "qrels" / f"{split}.tsv"
    files = [qrels, folder / "queries.jsonl", folder / "corpus.jsonl"]
    key = xxhash.xxh3_128_hexdigest(" ".join(map(manifest.digest, files)).encode())
    target = cache / ".beir" / key / f"{split}.jsonl"
    if (written := manifest.read(target.parent)) and manifest.holds(target.parent, written):
        return target
    judged = _judgments(qrels)
    asked = {query: min(line for _, line in own.values()) for query, own in judged.items()}
    offered = {name: line for own in judged.values() for name, (_, line) in own.items()}
    queries, texts = _texts(files[1], asked, qrels), _texts(files[2], offered, qrels)
    lines = (json.dumps(row, ensure_ascii=False) + "\n" for row in _rows(judged, queries, texts))
    if not (content := "".join(lines).encode()):
        raise InputError(f"{qrels}: judges no passage as relevant.")
    atomic.write_bytes(target, content, Readers.of(files, target))
    manifest.write(target.parent, "judgments", [target.name])
    return target


def _judgments(path: Path) -> _Judgments:
    judged: _Judgments = {}
    for record in formats.read(path, lambda names: set(_COLUMNS) <= set(map(fold, names))):
        try:
            cells = {fold(name): cell for name, cell in as_object(record.value).items()}
            if not set(_COLUMNS) <= set(cells):
                raise BadRow(f"the file needs the header {', '.join(_COLUMNS)}.")
            query, passage, score = (cells[name].strip() for name in _COLUMNS)
            if (grade := number(score)) is None:
                raise BadRow(f'"score" must be a number, but is "{score[:40]}".')
        except BadRow as error:
            raise InputError(f"{path}:{record.line}: {error}") from None
        judged.setdefault(query, {})[passage] = grade > 0, record.line
    return judged


def _texts(path: Path, wanted: dict[str, int], qrels: Path) -> dict[str, str]:
    """`wanted` has the line of the judgments that names each id."""
    found: dict[str, str] = {}
    for line, one in passages.with_lines(formats.read(path, bool), {}, path):
        if one.id and one.id in wanted and found.setdefault(one.id, one.text) != one.text:
            raise InputError(f'{path}:{line}: an earlier row has the id "{one.id[:80]}" too.')
    if lacking := [name for name in wanted if name not in found]:
        more = f", nor {len(lacking) - 1:,} more that are judged" * (len(lacking) > 1)
        raise InputError(
            f'{qrels}:{wanted[lacking[0]]}: {path.name} has no id "{lacking[0][:80]}"{more}. '
            "Remove those judgments, or add their texts."
        )
    return found


def _rows(
    judged: _Judgments, queries: dict[str, str], texts: dict[str, str]
) -> Iterator[dict[str, object]]:
    for query, own in judged.items():
        filled = [(texts[name], good) for name, (good, _) in own.items() if texts[name].strip()]
        positives = [text for text, good in filled if good] * bool(queries[query].strip())
        negatives = [text for text, good in filled if not good][:_IN_A_ROW]
        for start in range(0, len(positives), _IN_A_ROW):
            some = positives[start : start + _IN_A_ROW]
            yield {"query": queries[query], "pos": some, "neg": negatives}
