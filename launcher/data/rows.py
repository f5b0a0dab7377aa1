"""Reads pinned files, whole or a sample, and checks the form of their rows without a tokenizer."""

import json
from collections.abc import Iterator, Mapping
from itertools import groupby, islice
from pathlib import Path
from pkgutil import resolve_name

import xxhash

from launcher.config.schema import Config
from launcher.config.task_types import spec_of
from launcher.data import formats, passages, preferences, shapes, sources
from launcher.data.cells import BadRow, UnknownColumns, fold
from launcher.data.formats import Record
from launcher.data.prompts import prompt_hash
from launcher.data.reader import Reader
from launcher.data.transform import Transform
from launcher.errors import InputError, did_you_mean
from launcher.runs.plan import PinnedData, PinnedFile

MAX_PROBLEMS = 20
UNSPLITTABLE = (
    "data.long_rows: split is for plain text, since a later piece of a conversation would train "
    "an answer without its prompt. Use truncate or drop, or a larger data.max_length."
)
_CHECKED = 8 * 2**20
_FILES_SAMPLED = 8


class BadRows:
    """Bad rows, gathered so that one attempt shows many, until there are enough to stop."""

    def __init__(self) -> None:
        self._found: list[str] = []
        self._said: set[tuple[str, str]] = set()

    def add(self, file: PinnedFile, line: int | None, error: Exception) -> None:
        if isinstance(error, UnknownColumns):
            if (str(file.path), str(error)) in self._said:
                return
            self._said.add((str(file.path), str(error)))
        if len(self._found) == MAX_PROBLEMS:
            raise InputError(*self._found, f"There are more problems after these {MAX_PROBLEMS}.")
        self._found.append(f"{file.path}:{line}: {error}" if line else f"{file.path}: {error}")

    def report(self) -> None:
        if self._found:
            raise InputError(*self._found)


def records(file: PinnedFile) -> Iterator[Record]:
    """The file's records as they were written."""
    every = formats.read(file.path, _header_rule(file))
    if file.rows:
        count, sliced = file.rows[1] - file.rows[0], islice(every, *file.rows)
        every = (record._replace(done=n / count) for n, record in enumerate(sliced, 1))
    return every


def _header_rule(file: PinnedFile) -> formats.IsHeader:
    if file.side == "corpus":
        return lambda names: passages.is_header(names, file.columns)
    spec = spec_of(file.task)
    is_header = resolve_name(spec.row_format).is_header

    def known(names: list[str]) -> bool:
        return bool(is_header(names, file.columns))

    return any_header(file.path, known) if file.transformed or spec.is_custom else known


def any_header(path: Path, known: formats.IsHeader) -> formats.IsHeader:
    """For the user's code, which takes any columns.

    Unless known ones show a table's header, its first line is that; and a line of JSON that holds
    a single list is a row, not the list of all rows.
    """
    if formats.is_table(path):
        first = next(formats.read(path, known), None)
        return known if first and isinstance(first.value, dict) and known([*first.value]) else bool
    return bool if formats.suffix(path) in (".jsonl", ".ndjson") else known


def transformed(
    config: Config, file: PinnedFile, limit: float | None = None
) -> Iterator[tuple[Record, list[Record]]]:
    """Each record with those that `data.transform` makes of it, up to about `limit` characters."""
    transform = Transform(config.plugins["data.transform"]) if file.transformed else None
    size, any_kept = 0, False
    for record in records(file):
        made = transform(record) if transform else [record]
        yield record, made
        # However short, a row takes some time.
        size += max(record.size, 256)
        any_kept = any_kept or bool(made)
        if limit is not None and size > limit and any_kept:
            return


def _kept(config: Config, file: PinnedFile, limit: float | None = None) -> Iterator[Record]:
    return (record for _, made in transformed(config, file, limit) for record in made)


def sample(data: PinnedData, size: int) -> dict[int, float | None]:
    """The numbers of some files of every source, each with how much to read of it."""
    chosen: list[int] = []
    for _, group in groupby(range(len(data.files)), lambda number: data.files[number].source):
        numbers = list(group)
        chosen += numbers[:: -(-len(numbers) // _FILES_SAMPLED)]
    return dict.fromkeys(chosen, size / len(chosen))


def check_rows(config: Config, data: PinnedData) -> list[str]:
    """Raise for rows of a wrong form, and return warnings. Of large data, only a sample is read."""
    large = sources.is_large(data)
    limits: Mapping[int, float | None]
    limits = sample(data, _CHECKED) if large else dict.fromkeys(range(len(data.files)))
    if large and config.federated:  # No client goes unseen.
        limits = dict.fromkeys(range(len(data.files)), _CHECKED / len(data.files))
    problems = BadRows()
    unused: dict[str, None] = {}
    seen: dict[str, None] = {}
    ignored: set[str] = set()
    unasked: list[str] = []
    undecided: list[str] = []
    has_text = False
    for number, limit in limits.items():
        file, empty = data.files[number], True
        reader = Reader(config, file)
        for record in _kept(config, file, limit):
            empty = False
            try:
                row = reader.parse(record)
            except BadRow as error:
                problems.add(file, record.line, error)
                continue
            has_text = has_text or isinstance(row, str)
            seen |= dict.fromkeys(record.value)
            if getattr(row, "has_empty_prompt", False):
                unasked.append(f"{file.path}:{record.line}")
            if isinstance(row, preferences.Preference) and row.chosen == row.rejected:
                undecided.append(f"{file.path}:{record.line}")
            if file.side == "train" and (useless := config.task.row_problem(config, row)):
                problems.add(file, record.line, UnknownColumns(useless))
        ignored |= {fold(name.rpartition(".")[2]) for name in reader.ledger.unused}
        for name, advice in reader.ledger.warnings.items():
            unused[f'{file.path}: the column "{name}" is not used. {advice}'] = None
        if empty and not next(records(file), None):
            problems.add(file, None, BadRow("has no rows."))
    for file in data.corpus[:_FILES_SAMPLED]:
        _check_passages(file, problems)
    problems.report()
    if seen:
        _check_columns_exist(data, list(seen))
        if config.long_rows == "split" and not has_text:
            raise InputError(f"{UNSPLITTABLE} These rows are all conversations.")
    warnings, prefix = [*data.warnings, *unused], "In a sample: " if large else ""
    warnings += [
        f'{prefix}data.ignore_columns: no row has "{name}".{did_you_mean(name, seen)}'
        for name in config.data.ignore_columns
        if fold(name.rpartition(".")[2]) not in ignored and fold(name) not in map(fold, seen)
    ]
    if unasked:
        warnings.append(
            f"{prefix}Rows with an empty user turn, which are trained as they are: "
            f"{len(unasked):,}, the first at {unasked[0]}."
        )
    if undecided:
        warnings.append(
            f"{prefix}Rows whose chosen and rejected answers are the same, which teach nothing: "
            f"{len(undecided):,}, the first at {undecided[0]}."
        )
    return warnings


def _check_passages(file: PinnedFile, problems: BadRows) -> None:
    size = 0
    for record in records(file):
        try:
            passages.parse(record.value, file.columns)
        except BadRow as error:
            problems.add(file, record.line, error)
        if (size := size + record.size + 1) > _CHECKED:
            return
    if not size:
        problems.add(file, None, BadRow("has no rows."))


def _check_columns_exist(data: PinnedData, seen: list[str]) -> None:
    """A misspelt name would otherwise pass wherever the rows also have a usual shape."""
    named = {(part, name) for file in data.files for part, name in file.columns.items()}
    problems = [
        f'data.columns.{part}: no row has a column "{name}".{did_you_mean(name, seen)} '
        f"The columns are {', '.join(seen[:20])}."
        for part, name in sorted(named)
        if fold(name) not in map(fold, seen)
    ]
    if problems:
        raise InputError(*problems)


def hashed(config: Config, file: PinnedFile) -> Iterator[tuple[int, int, Record]]:
    """The records, after the two hashes that the cache knows them by."""
    reader = Reader(config, file)
    return ((*reader.hashes(row), record) for row, record in good(config, file))


def prompts(config: Config, file: PinnedFile) -> Iterator[int | None]:
    """For each row, the hash of its prompt, or nothing if it is a bad one."""
    reader = Reader(config, file)
    for record in _kept(config, file):
        try:
            yield prompt_hash(reader.parse(record))
        except BadRow:
            yield None


def contents(config: Config, file: PinnedFile) -> Iterator[int]:
    """Hashes of whole rows. Those of `hashed` may stand for a prompt or a query alone."""
    for row, _ in good(config, file):
        text = json.dumps(_content(row), sort_keys=True, default=str)
        yield xxhash.xxh3_64_intdigest(text.encode())


def _content(row: object) -> object:
    """Series have stored these hashes, so a part that a row does not have must not enter them."""
    if isinstance(row, preferences.Preference):
        return [_content(side) for side in row]
    return row[:3] if isinstance(row, shapes.Conversation) and not row.options else row


def good(config: Config, file: PinnedFile) -> Iterator[tuple[object, Record]]:
    """Bad rows are left to the checks."""
    reader = Reader(config, file)
    for record in _kept(config, file):
        try:
            yield reader.parse(record), record
        except BadRow:
            continue
