"""Turns `train[:50]` or `train[10%:20%]+test` into files, each with a range of its rows."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import islice
from pathlib import Path

from launcher.data import formats, layout
from launcher.data.memo import Memo
from launcher.data.splits import SplitChoice
from launcher.errors import InputError
from launcher.runs.plan import PinnedFile

_ENDLESS = 10**15


def take(
    choice: SplitChoice,
    fetch: Callable[[list[str]], list[Path]],
    pin: Callable[[Path], PinnedFile],
    memo: Memo,
    max_rows: int | None = None,
    of_each_file: bool = False,
) -> list[tuple[str, PinnedFile]]:
    """Each with its name. Files are fetched and counted only as far as their rows are used."""
    total = None if of_each_file else max_rows

    @cache
    def pinned(name: str) -> PinnedFile:
        return pin(fetch([name])[0])

    def length(file: PinnedFile, most: int | None = None) -> tuple[int, float]:
        question = ["rows", file.fingerprint, file.path.name, file.columns, file.task, most]
        question += ["transformed"] * file.transformed
        return memo.get(question, lambda: _length(file, most))

    def between(names: list[str], start: int, stop: int) -> Iterator[tuple[str, PinnedFile]]:
        for name in names:
            if stop <= 0:
                return
            count, about = length(pinned(name), stop + 1)
            first, last = max(start, 0), min(stop, count)
            if first < last:
                part = {"rows": (first, last), "share": (last - first) / about}
                yield name, pinned(name).model_copy(update=part if last - first < count else {})
            start, stop = start - count, stop - count

    def chosen() -> Iterator[tuple[str, PinnedFile]]:
        for part in choice.instruction.split("+"):
            if part in choice.splits:
                names = choice.splits[part]
                files = map(pinned, names) if total else map(pin, fetch(names))
                yield from zip(names, files, strict=True)
                continue
            split, start, stop = _bounds(part, choice, _ENDLESS, memo)
            names = choice.splits[split]
            # A share, or a count from the end, shows by its dependence on the length.
            if (start, stop) != _bounds(part, choice, 2 * _ENDLESS, memo)[1:]:
                fetch(names)
                count = sum(length(pinned(name))[0] for name in names)
                _, start, stop = _bounds(part, choice, count, memo)
            if not (own := list(between(names, start, min(stop, start + (total or stop))))):
                count = sum(length(pinned(name))[0] for name in names)
                raise ValueError(f"the slice {part} has none of its {count:,} rows.")
            yield from own

    def first(files: Iterable[tuple[str, PinnedFile]], most: int) -> list[tuple[str, PinnedFile]]:
        kept = []
        for name, file in files:
            start, stop = file.rows or (0, length(file, most + 1)[0])
            if (count := stop - start) > most:
                about = count / file.share if file.rows else length(file, most + 1)[1]
                part = {"rows": (start, start + most), "share": most / about}
                file = file.model_copy(update=part)
            kept.append((name, file))
            if (most := most - count) <= 0:
                break
        return kept

    if max_rows and of_each_file:
        return [first([one], max_rows)[0] for one in chosen()]
    return first(chosen(), total) if total else list(chosen())


def _bounds(part: str, choice: SplitChoice, length: int, memo: Memo) -> tuple[str, int, int]:
    lengths = dict.fromkeys(choice.splits, length)
    try:
        split, start, stop = memo.get(
            ["bounds", part, length], lambda: layout.bounds(part, lengths)
        )
    except ValueError as error:
        raise ValueError(
            f"{str(error).rstrip('.')}. Write a slice as train[:50], train[-50:] or train[10%:20%]."
        ) from None
    return split, start, stop


def _length(file: PinnedFile, most: int | None) -> tuple[int, float]:
    """The number of its rows, counted up to `most`, and an estimate of all."""
    from launcher.data.rows import records

    if formats.suffix(file.path) == ".parquet" and next(records(file), None):
        import pyarrow.parquet

        count = pyarrow.parquet.read_metadata(file.path).num_rows
        return count, count
    count, done = 0, 1.0
    for record in islice(records(file), most):
        # The reader has given up here, so the rows after it would be missing from the count.
        if isinstance(record.value, formats.Unreadable) and not record.size:
            raise InputError(f"{file.path}:{record.line}: {record.value.reason}")
        count, done = count + 1, record.done
    return count, count / done if count == most and done else count
