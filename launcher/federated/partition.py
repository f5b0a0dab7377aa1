"""Splits one dataset into the files of clients, as FedIT names them."""

import json
import math
import unicodedata
from collections import Counter
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from launcher import atomic, manifest
from launcher.data import cells, formats, shapes
from launcher.data.client_files import GLOBAL_TEST, GLOBAL_TRAINING
from launcher.data.rows import MAX_PROBLEMS
from launcher.errors import InputError, did_you_mean
from launcher.privacy import Readers
from launcher.runs.plan import PinnedFile

Index = NDArray[np.int64]
_DRAWS = 1000


@dataclass(frozen=True)
class PartitionOptions:
    clients: int
    by: Literal["even", "shards", "dirichlet"]
    column: str
    shards: int
    alpha: float
    min_rows: int
    test_size: float
    seed: int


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
    train, test = _hold_out(rows, options.test_size, draw)
    least = max(options.min_rows, options.shards if options.by == "shards" else 1)
    if len(train) < options.clients * least:
        raise InputError(
            f"--clients: {len(train):,} rows are too few to give {options.clients:,} clients "
            f"{least:,} each. Lower --clients."
        )
    kinds = np.unique([(name or "").casefold() for name in rows.categories], return_inverse=True)[1]
    if options.by == "even":
        parts = np.array_split(train, options.clients)
    elif options.by == "shards":
        parts = _shards(train[np.argsort(kinds[train], kind="stable")], options, draw)
    else:
        parts = _dirichlet(
            [train[kinds[train] == k] for k in np.unique(kinds[train])], options, draw
        )
    files = {f"local_training_{number}": np.sort(part) for number, part in enumerate(parts)}
    files |= {GLOBAL_TEST: np.sort(test)} if len(test) else {}
    readers = Readers.of((file.path for file in data), output)
    with atomic.new_folder(output) as folder:
        readers.restrict(folder)
        for name, own in (files | {GLOBAL_TRAINING: np.sort(train)}).items():
            text = ",\n".join(rows.texts[number] for number in own)
            (folder / f"{name}.json").write_text(f"[\n{text}\n]\n", encoding="utf-8")
        manifest.write(folder, "partition")
        readers.restrict_all(folder)
    return {f"{name}.json": Counter(rows.categories[i] for i in own) for name, own in files.items()}


def _require_sensible(output: Path, options: PartitionOptions) -> None:
    # Among new files, one of an earlier partition would pass for a client.
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise InputError(f"{output} exists, and is not an empty folder. Name a new one.")
    if not 0 < options.alpha < math.inf:
        raise InputError(f"--alpha: {options.alpha} must be a number above 0.")
    if not (0 <= options.test_size < 1 or (options.test_size > 0 and options.test_size % 1 == 0)):
        raise InputError("--test-size: must be a share between 0 and 1, or a whole number of rows.")


def _read(data: list[PinnedFile], options: PartitionOptions) -> Rows:
    column = cells.fold(options.column)

    def is_header(names: list[str]) -> bool:
        return shapes.is_header(names, {}) or (len(names) > 1 and column in map(cells.fold, names))

    rows, problems = Rows([], []), []
    spellings: dict[str, str] = {}
    for file in data:
        for record in islice(formats.read(file.path, is_header), *file.rows or [None]):
            try:
                text, name = _row(record.value, column, needed=options.by != "even")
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


def _hold_out(rows: Rows, size: float, draw: np.random.RandomState) -> tuple[Index, Index]:
    """Both splits, shuffled. The copies of a held-out row are held out too."""
    order = draw.permutation(len(rows.texts))
    count = int(size) if size >= 1 else math.ceil(round(size * len(order), 6))
    chosen = {rows.texts[number] for number in order[:count]}
    held = np.array([rows.texts[number] in chosen for number in order])
    if held.all():
        raise InputError(f"--test-size: {size:g} holds out all {len(order):,} rows. Lower it.")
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
