"""Splits one dataset into the files of clients, as FedIT names them."""

import json
import math
import re
import unicodedata
from collections import Counter
from dataclasses import asdict, dataclass
from itertools import count, islice
from pathlib import Path
from typing import Any, Literal

import numpy as np
import yaml
from numpy.typing import NDArray

from launcher import atomic, manifest
from launcher.config.data import GLOBAL_TEST
from launcher.data import cells, formats, shapes
from launcher.data.client_files import GLOBAL_TRAINING
from launcher.data.rows import MAX_PROBLEMS
from launcher.errors import InputError, did_you_mean
from launcher.privacy import Readers
from launcher.runs.plan import PinnedFile

Index = NDArray[np.int64]
Method = Literal["even", "shards", "dirichlet", "column"]
RECORD = "partition.yaml"
"""In a format that no source reads as rows."""
_DRAWS = 1000
_MOST_CLIENTS = 10_000


@dataclass(frozen=True)
class PartitionOptions:
    clients: int
    by: Method
    column: str
    shards: int
    alpha: float
    min_rows: int
    test_size: float
    seed: int
    test_per_category: int = 0


@dataclass(frozen=True)
class Rows:
    texts: list[str]
    """As JSON."""
    categories: list[str | None]


def partition(
    data: list[PinnedFile], output: Path, options: PartitionOptions
) -> dict[str, Counter[str | None]]:
    """Write the folder, and count the categories in each of its files but the pooled one."""
    _require_sensible(output, options)
    rows = _read(data, options)
    draw = np.random.RandomState(divmod(options.seed, 2**32))
    kinds = np.unique([(name or "").casefold() for name in rows.categories], return_inverse=True)[1]
    train, test = _hold_out(rows, kinds, options, draw)
    if options.by == "column":
        parts = _by_value(rows, _groups(train, kinds), options)
    else:
        parts = {str(n): part for n, part in enumerate(_drawn(train, kinds, options, draw))}
    files = {f"local_training_{name}": np.sort(part) for name, part in parts.items()}
    files |= {GLOBAL_TEST: np.sort(test)} if len(test) else {}
    table = {
        f"{name}.json": Counter(rows.categories[i] for i in own) for name, own in files.items()
    }
    readers = Readers.of((file.path for file in data), output)
    with atomic.new_folder(output) as folder:
        readers.restrict(folder)
        for name, own in (files | {GLOBAL_TRAINING: np.sort(train)}).items():
            text = ",\n".join(rows.texts[number] for number in own)
            (folder / f"{name}.json").write_text(f"[\n{text}\n]\n", encoding="utf-8")
        (folder / RECORD).write_text(_record(data, options, table), encoding="utf-8")
        manifest.write(folder, "partition")
        readers.restrict_all(folder)
    return table


def _record(
    data: list[PinnedFile], options: PartitionOptions, table: dict[str, Counter[str | None]]
) -> str:
    clients = sum(name.startswith("local_") for name in table)
    record = {
        "format": 1,
        "data": [
            {"file": f.path.name, "xxh128": f.fingerprint, "rows": f.rows and [*f.rows]}
            for f in data
        ],
        "options": asdict(options) | {"clients": clients},
        "files": {
            name: {"rows": own.total(), "categories": {k: n for k, n in own.most_common() if k}}
            for name, own in table.items()
        },
    }
    return yaml.safe_dump(record, sort_keys=False, allow_unicode=True)


def _drawn(
    train: Index, kinds: Index, options: PartitionOptions, draw: np.random.RandomState
) -> list[Index]:
    least = max(options.min_rows, options.shards if options.by == "shards" else 1)
    if len(train) < options.clients * least:
        raise InputError(
            f"--clients: {len(train):,} rows are too few to give {options.clients:,} clients "
            f"{least:,} each. Lower --clients."
        )
    if options.by == "even":
        return np.array_split(train, options.clients)
    if options.by == "shards":
        return _shards(np.concatenate(_groups(train, kinds)), options, draw)
    return _dirichlet(_groups(train, kinds), options, draw)


def _groups(numbers: Index, kinds: Index) -> list[Index]:
    """By category, each in the given order."""
    ordered = numbers[np.argsort(kinds[numbers], kind="stable")]
    return np.split(ordered, np.flatnonzero(np.diff(kinds[ordered])) + 1)


def _by_value(rows: Rows, groups: list[Index], options: PartitionOptions) -> dict[str, Index]:
    """Each client is named for its value, as far as a file can be."""
    if len(groups) > _MOST_CLIENTS:
        raise InputError(
            f'--column: "{options.column}" has {len(groups):,} values, and a partition at most '
            f"{_MOST_CLIENTS:,} clients. Name another column."
        )
    parts: dict[str, Index] = {}
    for group in groups:
        value = rows.categories[group[0]] or ""
        if len(group) < options.min_rows:
            raise InputError(f'--min-rows: "{value[:80]}" has only {len(group)} rows. Lower it.')
        name = re.sub(r"[^\w-]+", "_", value.lower())[:48].strip("_-") or "client"
        names = (f"{name}-{n}" if n > 1 else name for n in count(1))
        parts[next(one for one in names if one not in parts)] = group
    return parts


def _require_sensible(output: Path, options: PartitionOptions) -> None:
    # Among new files, one of an earlier partition would pass for a client.
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise InputError(f"{output} exists, and is not an empty folder. Name a new one.")
    if not 0 < options.alpha < math.inf:
        raise InputError(f"--alpha: {options.alpha} must be a number above 0.")
    if options.test_size and options.test_per_category:
        raise InputError("--test-per-category: cannot be given with --test-size. Keep one.")
    if not (0 <= options.test_size < 1 or (options.test_size > 0 and options.test_size % 1 == 0)):
        raise InputError("--test-size: must be a share between 0 and 1, or a whole number of rows.")


def _read(data: list[PinnedFile], options: PartitionOptions) -> Rows:
    column = cells.fold(options.column)

    def is_header(names: list[str]) -> bool:
        return shapes.is_header(names, {}) or (len(names) > 1 and column in map(cells.fold, names))

    rows, problems = Rows([], []), []
    spellings: dict[str, str] = {}
    needed = options.by != "even" or options.test_per_category > 0
    for file in data:
        for record in islice(formats.read(file.path, is_header), *file.rows or [None]):
            try:
                text, name = _row(record.value, column, needed)
            except cells.BadRow as error:
                problems.append(f"{file.path}:{record.line}: {error}")
                if len(problems) == MAX_PROBLEMS or isinstance(error, cells.UnknownColumns):
                    raise InputError(*problems) from None
                continue
            rows.texts.append(text)
            rows.categories.append(name and spellings.setdefault(name.casefold(), name))
    if problems or not rows.texts:
        raise InputError(*problems or [f"{data[0].path}: has no rows."])
    return rows


def _row(value: Any, column: str, needed: bool) -> tuple[str, str | None]:
    value = cells.as_object(value)
    text = cells.as_text(formats.dumps(value), "the row")
    by_name = {cells.fold(name): cell for name, cell in value.items()}
    if needed and column not in by_name:
        raise cells.UnknownColumns(
            f'the row has no column "{column}", only {", ".join(list(value)[:20])}.'
            f"{did_you_mean(column, value)} Name the categories' column with --column."
        )
    cell = by_name.get(column)
    name = " ".join(str(cell).split()) if isinstance(cell, str | int | float) else ""
    if needed and not name:
        raise cells.BadRow(f'"{column}" must name one category, but is {json.dumps(cell)[:40]}.')
    return text, unicodedata.normalize("NFC", name) or None


def _hold_out(
    rows: Rows, kinds: Index, options: PartitionOptions, draw: np.random.RandomState
) -> tuple[Index, Index]:
    """Both splits, shuffled. The copies of a held-out row are held out too."""
    order, size = draw.permutation(len(rows.texts)), options.test_size
    first = order[: int(size) if size >= 1 else math.ceil(round(size * len(order), 6))]
    asked = f"--test-size: {size:g}"
    if each := options.test_per_category:
        first = np.concatenate([group[:each] for group in _groups(order, kinds)])
        asked = f"--test-per-category: {each}"
    chosen = {rows.texts[number] for number in first}
    held = np.array([rows.texts[number] in chosen for number in order])
    if held.all():
        raise InputError(f"{asked} holds out all {len(order):,} rows. Lower it.")
    return order[~held], order[held]


def _shards(
    by_category: Index, options: PartitionOptions, draw: np.random.RandomState
) -> list[Index]:
    shards = np.array_split(by_category, options.clients * options.shards)
    hands = draw.permutation(len(shards)).reshape(options.clients, options.shards)
    parts = [np.concatenate([shards[number] for number in hand]) for hand in hands]
    if (least := min(map(len, parts))) < options.min_rows:
        raise InputError(f"--min-rows: these shards give one client only {least} rows. Lower it.")
    return parts


def _dirichlet(
    groups: list[Index], options: PartitionOptions, draw: np.random.RandomState
) -> list[Index]:
    """Each category is shared out by a draw of its own, until no client has too few rows."""
    sizes = np.array([len(group) for group in groups])[:, None]
    for _ in range(_DRAWS):
        shares = draw.dirichlet([options.alpha] * options.clients, len(groups))
        if not np.isfinite(shares).all():  # A tiny alpha can leave every share at zero.
            continue
        ends = np.rint(shares.cumsum(1) * sizes).astype(np.int64)
        if np.diff(ends, prepend=0).sum(0).min() >= options.min_rows:
            pieces = [np.split(group, own[:-1]) for group, own in zip(groups, ends, strict=True)]
            return [np.concatenate(own) for own in zip(*pieces, strict=True)]
    raise InputError(
        f"--min-rows: none of {_DRAWS:,} draws gave every client {options.min_rows} rows. "
        "Raise --alpha, or lower --min-rows or --clients."
    )
