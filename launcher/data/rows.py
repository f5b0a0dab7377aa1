"""Reads pinned files, whole or a sample, and checks the form of their rows without a tokenizer."""

from collections.abc import Iterator
from itertools import groupby

from launcher.config.data import COLUMNS
from launcher.config.schema import Config
from launcher.data import formats, shapes, sources
from launcher.data.formats import Record
from launcher.errors import InputError, did_you_mean
from launcher.runs.plan import PinnedData, PinnedFile

MAX_PROBLEMS = 20
_CHECKED = 8 * 2**20
_FILES_SAMPLED = 8


class Problems:
    """Bad rows, gathered so that one attempt shows many, until there are enough to stop."""

    def __init__(self) -> None:
        self._found: list[str] = []
        self._said: set[tuple[str, str]] = set()

    def add(self, file: PinnedFile, line: int | None, error: Exception) -> None:
        if isinstance(error, shapes.UnknownColumns):
            if (str(file.path), str(error)) in self._said:
                return
            self._said.add((str(file.path), str(error)))
        if len(self._found) == MAX_PROBLEMS:
            raise InputError(*self._found, f"There are more problems after these {MAX_PROBLEMS}.")
        self._found.append(f"{file.path}:{line}: {error}" if line else f"{file.path}: {error}")

    def report(self) -> None:
        if self._found:
            raise InputError(*self._found)


def records(file: PinnedFile, limit: float | None = None) -> Iterator[Record]:
    """The file's records, or the first of them up to about `limit` characters."""
    size = 0
    for record in formats.read(file.path, lambda names: shapes.is_header(names, file.columns)):
        yield record
        # However short, a row takes some time.
        size += max(record.size, 256)
        if limit is not None and size > limit:
            return


def sample(data: PinnedData, size: int) -> dict[int, float | None]:
    """The numbers of some files of every source, each with how much to read of it."""
    chosen: list[int] = []
    for _, group in groupby(range(len(data.files)), lambda number: data.files[number].source):
        numbers = list(group)
        chosen += numbers[:: -(-len(numbers) // _FILES_SAMPLED)]
    return dict.fromkeys(chosen, size / len(chosen))


def overlap_warning(shared: int, total: int, first: str) -> str:
    return (
        f"{shared:,} of {total:,} eval rows are also in the training data (the first: {first}), "
        "so the evaluation loss will look better than it is."
    )


def check_rows(config: Config, data: PinnedData) -> list[str]:
    """Raise for rows of a wrong form, and return warnings. Of large data, only a sample is read."""
    large = sources.is_large(data)
    limits = sample(data, _CHECKED) if large else dict.fromkeys(range(len(data.files)))
    problems = Problems()
    warnings: list[str] = []
    seen: dict[str, None] = {}
    train: set[int] = set()
    held_out: list[tuple[int, str]] = []
    unasked: list[str] = []
    for number, limit in limits.items():
        file, empty = data.files[number], True
        for record in records(file, limit):
            first, empty = empty, False
            try:
                row = shapes.parse(record.value, file.columns)
            except shapes.BadRow as error:
                problems.add(file, record.line, error)
                continue
            seen |= dict.fromkeys(record.value)
            if first:
                warnings += _unused_input(file, record)
            if not isinstance(row, str) and row.has_empty_prompt:
                unasked.append(f"{file.path}:{record.line}")
            if file.side == "eval":
                held_out.append((shapes.content_hash(row), f"{file.path}:{record.line}"))
            elif config.data.eval:
                train.add(shapes.content_hash(row))
        if empty:
            problems.add(file, None, shapes.BadRow("has no rows."))
    problems.report()
    _check_columns_exist(data, list(seen))
    prefix = "In a sample: " if large else ""
    if unasked:
        warnings.append(
            f"{prefix}Rows with an empty user turn, which are trained as they are: "
            f"{len(unasked):,}, the first at {unasked[0]}."
        )
    if shared := [place for content, place in held_out if content in train]:
        warnings.append(prefix + overlap_warning(len(shared), len(held_out), shared[0]))
    return warnings


def _unused_input(file: PinnedFile, record: Record) -> list[str]:
    used = shapes.find_columns(record.value, file.columns)
    return [
        f'{file.path}: the column "{name}" is not used. To add it to the prompt, set '
        f"data.columns.input to {name}."
        for name in record.value
        if "prompt" in used and shapes.fold(name) in COLUMNS["input"] and name not in used.values()
    ]


def _check_columns_exist(data: PinnedData, seen: list[str]) -> None:
    """A misspelt name would otherwise pass wherever the rows also have a usual shape."""
    named = {(part, name) for file in data.files for part, name in file.columns.items()}
    problems = [
        f'data.columns.{part}: no row has a column "{name}".{did_you_mean(name, seen)} '
        f"The columns are {', '.join(seen[:20])}."
        for part, name in sorted(named)
        if shapes.fold(name) not in map(shapes.fold, seen)
    ]
    if problems:
        raise InputError(*problems)
