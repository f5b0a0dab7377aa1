"""The rows to mine for, by query, and the files that they are written to again."""

import json
import os
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from launcher import manifest
from launcher.config.schema import Config
from launcher.data import retrieval, rows
from launcher.data.cache import Prepared
from launcher.data.reader import Reader
from launcher.data.retrieval import Labelled, Passage, Query
from launcher.runs.plan import PinnedData, PinnedFile


def key(text: str) -> int:
    """A copy of a positive in another case or spacing is a positive too."""
    folded = " ".join(unicodedata.normalize("NFC", text).casefold().split())
    return xxhash.xxh3_64_intdigest(folded.encode())


@dataclass
class MinedQuery:
    """A query of one split, which may have several rows."""

    row: Query
    """Its first."""
    is_held_out: bool
    positives: dict[int, str]
    """From all rows with its text, by key."""
    negatives: dict[int, str] = field(default_factory=dict)
    """Those that its rows have already."""
    found: list[tuple[str, str | None]] = field(default_factory=list)
    """The texts and ids of its new negatives, or if it is held out, of its candidates."""


@dataclass
class MinedRow:
    row: Query
    file: int
    is_held_out: bool
    asked: MinedQuery | None
    """None for a row that stays as it is."""
    ids: list[str | None] = field(default_factory=list)
    ranks: list[int | None] | None = None
    """Of its positives among the retriever's candidates."""


def read(config: Config, data: PinnedData) -> tuple[list[MinedRow], list[MinedQuery]]:
    """With the queries to search for."""
    held_out = Prepared(data.cache).eval if config.data.eval_size else None
    prompts = set(held_out.rows["prompt"].tolist() if held_out else ())
    found, queries = [], dict[object, MinedQuery]()
    positives: dict[int, dict[int, str]] = {}
    for number, file in enumerate(data.files):
        reader, stands_alone = Reader(config, file), retrieval.stands_alone(file.path)
        for row, _ in rows.good(config, file):
            assert isinstance(row, Query)
            is_held_out = file.side == "eval" or reader.hashes(row)[1] in prompts
            known = positives.setdefault(key(row.text), {})
            known |= {key(one.text): one.text for one in row.positives}
            asked = None
            if not stands_alone and (config.task.reranks or not is_held_out):
                name = is_held_out, row.instruction, row.text
                asked = queries.setdefault(name, MinedQuery(row, is_held_out, known))
                asked.negatives |= {key(one.text): one.text for one in row.negatives}
            found.append(MinedRow(row, number, is_held_out, asked))
    return found, [one for one in queries.values() if one.positives]


def completed(found: list[MinedRow]) -> Iterator[MinedRow]:
    """With what was found. The rows of a held-out query become one."""
    for one in found:
        row, asked = one.row, one.asked
        if asked and asked.is_held_out and asked.positives:
            if row is not asked.row:
                continue
            places = {key(text): rank for rank, (text, _) in enumerate(asked.found, 1)}
            new = [(text, id) for text, id in asked.found if key(text) not in asked.positives]
            one.ranks, one.ids = list(map(places.get, asked.positives)), [id for _, id in new]
            sides = asked.positives.values(), (text for text, _ in new)
            good, bad = ([Passage(text, None) for text in side] for side in sides)
            one.row = Query(row.text, row.instruction, good, bad)
        elif asked and asked.is_held_out:
            continue  # Without a positive, it has nothing to rank.
        elif asked and row.positives:
            added = [Passage(text, None) for text, _ in asked.found]
            one.row = row._replace(negatives=row.negatives + added)
            one.ids = [id for _, id in asked.found]
        yield one


def write(folder: Path, found: list[MinedRow], data: PinnedData) -> list[PinnedFile]:
    """A file for each split, or several where sources are weighted or trained unlike."""
    groups: dict[tuple[bool, float, bool], list[MinedRow]] = {}
    alone = [retrieval.stands_alone(file.path) for file in data.files]
    for one in sorted(found, key=lambda one: one.is_held_out):
        file = data.files[one.file]
        weight = 1.0 if one.is_held_out and file.side == "train" else file.weight
        groups.setdefault((one.is_held_out, weight, alone[one.file]), []).append(one)
    files = []
    for number, ((is_held_out, weight, stands_alone), own) in enumerate(groups.items()):
        side = "eval" if is_held_out else "train"
        is_one = sum(held == is_held_out for held, *_ in groups) == 1
        name = side + f"-{number}" * (not is_one) + "-no_in_batch_neg" * stands_alone
        with (path := folder / f"{name}.jsonl").open("w", encoding="utf-8") as output:
            output.writelines(json.dumps(_record(one), ensure_ascii=False) + "\n" for one in own)
        about = os.stat(path)  # noqa: PTH116
        changes = {"path": path, "side": side, "source": number, "weight": weight, "columns": {}}
        changes |= {"size": about.st_size, "modified": about.st_mtime_ns, "share": 1, "rows": None}
        changes |= {"fingerprint": manifest.digest(path), "transformed": False}
        files.append(data.files[own[0].file].model_copy(update=changes))
    return files


def _record(one: MinedRow) -> dict[str, Any]:
    row = one.row
    record: dict[str, Any] = {"query": row.text, "prompt": row.instruction}
    if isinstance(row, Labelled):
        record["passages"] = [passage.text for passage in row.positives + row.negatives]
        record["labels"] = [1] * len(row.positives) + [0] * len(row.negatives)
    else:
        sides = {"pos": row.positives, "neg": row.negatives}
        record |= {name: [passage.text for passage in side] for name, side in sides.items()}
        if all(passage.score is not None for passage in row.positives + row.negatives):
            record |= {f"{name}_scores": [p.score for p in side] for name, side in sides.items()}
    record |= {"pos_ranks": one.ranks, "mined_ids": one.ids if any(one.ids) else None}
    return {name: value for name, value in record.items() if value is not None}
