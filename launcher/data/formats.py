"""Reads the records of a file as they were written: no schema is guessed, no value converted."""

import csv
import gzip
import io
import itertools
import json
import math
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from launcher.data import tables
from launcher.errors import InputError

MAX_ROW = 4 * 2**20
"""The most characters in one row: about a million tokens."""
TOO_LARGE = (
    f"the row is larger than the limit of {MAX_ROW // 2**20} MiB. "
    "Split it, or look for a missing line break or quote. If it is an object that holds a list "
    "of rows, save that list alone."
)

_JSON, _TABLE, _ARROW = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv"), (".parquet", ".arrow")
SUFFIXES = (*_JSON, *_TABLE, *_ARROW)
_TITLE_ROWS = 20
_ONE_OR_MANY = (
    "a quote opens here and closes on line {last}, so these lines may be one row or several. If "
    'several, put this cell in quotes and write its own " as "". If one, save as CSV or JSON Lines.'
)
_SPACE = re.compile(r"\s*")
_ENCODER = json.JSONEncoder(ensure_ascii=False, default=str)
_WRAPPER = re.compile(r'\{\s*"([^"\\]{1,100})"\s*:\s*(?=\[\s*\{)')

IsHeader = Callable[[list[str]], bool]
"""Whether these are the columns of a row."""


class Record(NamedTuple):
    line: int
    """Where it starts, from 1. In Parquet and Arrow files, the row's number."""
    value: Any
    """An `Unreadable` in place of a record that could not be parsed."""
    size: int
    done: float
    """About how much of the file has been read, from 0 to 1."""


class Unreadable(NamedTuple):
    reason: str


class _Stop(Exception):
    """A fault, with its line, after which the rest of the file cannot be read."""


class Spelt(float):
    """A number that Python would write otherwise, as `1.10`. As text, it is trained as written."""

    __slots__ = ("text",)
    text: str


def parse_float(text: str) -> float:
    if repr(value := float(text)) == text:
        return value
    spelt = Spelt(value)
    spelt.text = text
    return spelt


# pandas writes NaN for a missing value.
_DECODER = json.JSONDecoder(parse_float=parse_float, parse_constant=lambda _: None)


def dumps(value: Any) -> str:
    """A record as one line of JSON, with its numbers as they were written."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{dumps(str(k))}: {dumps(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(dumps, value))}]"
    return value.text if isinstance(value, Spelt) else _ENCODER.encode(value)


def suffix(path: Path) -> str:
    """The ending that names the format, as `.csv` does in `Rows.CSV.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in (".gz", ".parquet")


def is_table(path: Path) -> bool:
    return suffix(path) in _TABLE


def spans_lines(head: str) -> bool:
    """Whether JSON that starts so is an array or indented objects, and not an object a line."""
    return bool(re.match(r"\s*(\[|\{\s*\n)", head))


def read(path: Path, is_header: IsHeader) -> Iterator[Record]:
    try:
        if suffix(path) in _ARROW:
            yield from _arrow_rows(path)
            return
        with path.open("rb") as raw:
            size = max(path.stat().st_size, 1)
            binary: Any = gzip.GzipFile(fileobj=raw) if is_compressed(path) else raw
            # UTF-16 without a byte order mark would pass for UTF-8 with a NUL in every other place.
            if not json.detect_encoding(binary.peek(4)[:4]).startswith("utf-8"):
                raise UnicodeError
            text = io.TextIOWrapper(binary, encoding="utf-8-sig")
            if is_table(path):
                usual = "\t" if suffix(path) == ".tsv" else ","
                yield from _table_rows(text, lambda: raw.tell() / size, usual, is_header)
            else:
                yield from _json_rows(text, lambda: raw.tell() / size, is_header)
    except _Stop as stop:
        yield Record(stop.args[0], Unreadable(stop.args[1]), 0, 1.0)
    except UnicodeError:
        raise InputError(
            f'{path}: is not UTF-8 text. Save it as UTF-8 (in a spreadsheet, "CSV UTF-8").'
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"{path}: cannot be read: {reason}.") from None


def _lines(text: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW + 1), ""), 1):
        if len(line) > MAX_ROW:
            raise _Stop(number, TOO_LARGE)
        yield line


def _json_fault(error: ValueError | RecursionError) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}."
    return "the JSON is nested too deeply, or holds an endless number."


def _json_rows(text: TextIO, done: Callable[[], float], is_header: IsHeader) -> Iterator[Record]:
    """JSON Lines or an array, told apart by content since either goes by either ending."""
    head = text.read(4096)
    opening = _WRAPPER.match(head, len(head) - len(head.lstrip()))
    wrapper = opening.end() if opening and not is_header([opening[1]]) else 0
    if wrapper and not _holds_rows(head + text.read(MAX_ROW), wrapper):
        wrapper = 0
    text.seek(0)
    if wrapper or spans_lines(head):
        yield from _json_values(text, done, wrapper)
        return
    started = False
    for number, line in enumerate(_lines(text), 1):
        # Files joined with `cat` keep their byte order marks.
        if line := line.lstrip("\ufeff").rstrip():
            if not (started or line.lstrip().startswith(("{", '"'))):
                raise _Stop(number, f"not valid JSON: the file starts with {line[:30]!r}.")
            started = True
            try:
                value = _DECODER.decode(line)
            except (ValueError, RecursionError) as error:
                value = Unreadable(_json_fault(error))
            yield Record(number, value, len(line), done())


def _holds_rows(head: str, array: int) -> bool:
    """Whether the first object is `{"data": [rows]}`, and no row that opens with a list."""
    with suppress(ValueError, RecursionError):  # It may well be longer than the head.
        first, _ = _DECODER.raw_decode(head, head.index("{", array))
        if {"role", "from"} & {key.lower() for key in first}:
            return False
        return len(_DECODER.raw_decode(head.lstrip())[0]) == 1
    return True


def _json_values(text: TextIO, done: Callable[[], float], wrapper: int) -> Iterator[Record]:
    """The items of an array, or indented objects one after another, never all in memory.

    The array may be the only value of an object, which then takes the first `wrapper` characters.
    """
    buffer, at, line, passed = "", 0, 1, 0

    def read_more() -> bool:
        nonlocal buffer, at, passed
        if more := text.read(max(2**16, len(buffer) - at)):
            # A short line is kept from its start, so that an error's column is right.
            cut = max(buffer.rfind("\n", 0, at) + 1, at - 4096)
            buffer, at, passed = buffer[cut:] + more, at - cut, passed + cut
        return bool(more)

    def advance(to: int) -> None:
        nonlocal at, line
        at, line = to, line + buffer.count("\n", at, to)

    def peek() -> str:
        while True:
            advance(_SPACE.match(buffer, at).end())  # type: ignore[union-attr]
            if at < len(buffer) or not read_more():
                return buffer[at : at + 1]

    def item() -> Record:
        while True:
            try:
                value, end = _DECODER.raw_decode(buffer, at)
                break
            except json.JSONDecodeError as error:
                cut_off = error.pos > len(buffer) - 16 or error.msg.startswith("Unterminated")
                if cut_off and len(buffer) - at > MAX_ROW:
                    raise _Stop(line, TOO_LARGE) from None
                if not (cut_off and read_more()):
                    where = line + buffer.count("\n", at, error.pos)
                    raise _Stop(where, _json_fault(error)) from None
            except (ValueError, RecursionError) as error:
                raise _Stop(line, _json_fault(error)) from None
        if end - at > MAX_ROW:
            raise _Stop(line, TOO_LARGE)
        record = Record(line, value, end - at, done() * (passed + end) / (passed + len(buffer)))
        advance(end)
        return record

    read_more()
    advance(wrapper)
    while first := peek():
        if first != "[":
            yield item()
            continue
        advance(at + 1)
        while peek() not in ("]", ""):
            yield item()
            if peek() == ",":
                advance(at + 1)
            elif peek() not in ("]", ""):
                raise _Stop(line, "not valid JSON: a comma is missing before this row.")
        if not peek():
            raise _Stop(line, 'the file ends before its closing "]". Was it cut short?')
        advance(at + 1)
        if wrapper:
            closing = peek()
            advance(at + 1)
            if closing != "}" or peek():
                raise _Stop(line, 'only "}" may follow the list of rows. Save that list alone.')


def _table_rows(
    text: TextIO, done: Callable[[], float], usual: str, is_header: IsHeader
) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW))
    lines = _lines(text)
    head = list(itertools.islice(lines, _TITLE_ROWS))
    if not head:
        return
    skipped, separator = tables.find_header(head, usual, is_header)
    body: Iterator[str] = itertools.chain(head[skipped + 1 :], lines)
    tabs, ambiguous_quotes = head[skipped].count("\t"), separator == "\t"
    reader = csv.reader(
        itertools.chain([head[skipped]], tables.quoted(body, tabs) if ambiguous_quotes else body),
        delimiter=separator,
        skipinitialspace=f"{separator} " in head[skipped],
        strict=True,
    )
    line = skipped + 1
    try:
        header = [name.strip() for name in next(reader)]
        named = [name.lower() for name in header if name]
        if twice := [name for name in named if named.count(name) > 1]:
            raise _Stop(line, f'two columns are named "{twice[0]}". Rename one.')
        line = skipped + reader.line_num + 1
        for cells in reader:
            last = skipped + reader.line_num
            if ambiguous_quotes and last > line and "\n" in "".join(cells).strip():
                if tables.are_rows("\t".join(cells).split("\n"), tabs):
                    raise _Stop(line, _ONE_OR_MANY.format(last=last))
                ambiguous_quotes = False
            if any(map(str.strip, cells)) and cells != header:
                size = sum(map(len, cells))
                value = _table_row(header, cells) if size <= MAX_ROW else Unreadable(TOO_LARGE)
                yield Record(line, value, size, done())
            line = last + 1
    except csv.Error as error:
        quotes = 'a quoted cell does not end where it should. Write a " inside a cell as "".'
        raise _Stop(line, TOO_LARGE if "field limit" in str(error) else quotes) from None


def _table_row(header: list[str], cells: list[str]) -> dict[str, str] | Unreadable:
    width = max((i for i, name in enumerate(header, 1) if name), default=0)
    if len(cells) < width or any(map(str.strip, cells[width:])):
        return Unreadable(
            f"the header has {width} cells and this row has {len(cells)}. "
            "Put quotes around a cell that holds the separator or a line break."
        )
    return {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _arrow_rows(path: Path) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    def plain(value: Any, kind: Any) -> Any:
        if isinstance(value, float):  # pandas writes NaN for a missing value.
            return value if math.isfinite(value) else None
        if value is None or isinstance(value, Unreadable):
            return value
        if isinstance(kind, pyarrow.JsonType):
            return _DECODER.decode(value)
        if isinstance(value, dict):
            # A struct has the keys of all rows, with null for those that this row never had.
            return {k: plain(v, kind.field(k).type) for k, v in value.items() if v is not None}
        if pyarrow.types.is_map(kind):
            return {k: plain(v, kind.item_type) for k, v in value}
        if isinstance(value, list):
            return [plain(item, kind.value_type) for item in value]
        return value

    def cell(scalar: Any) -> Any:
        try:
            return scalar.as_py()
        except OverflowError:
            if pyarrow.types.is_struct(scalar.type):
                return {key: cell(field) for key, field in scalar.items()}
            if isinstance(scalar, pyarrow.ListScalar) and not pyarrow.types.is_map(scalar.type):
                return [cell(item) for item in scalar]
            return Unreadable("a date out of range")

    def cells(column: Any) -> list[Any]:
        try:
            values = column.to_pylist()
        except OverflowError:
            values = [cell(scalar) for scalar in column]
        kind = column.type
        if pyarrow.types.is_float32(kind):  # As a double, its 0.1 is 0.10000000149011612.
            values = [text and float(text) for text in column.cast("string").to_pylist()]
        return [plain(value, kind) for value in values]

    try:
        with pyarrow.memory_map(str(path)) as file:
            if suffix(path) == ".parquet":
                table = pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
                batches, total = table.iter_batches(batch_size=256), table.metadata.num_rows
            else:
                # `datasets` writes Arrow's stream format, and pandas and Polars its file format.
                is_feather = file.read_at(6, 0) == b"ARROW1" if file.size() else False
                open_table = pyarrow.ipc.open_file if is_feather else pyarrow.ipc.open_stream
                table = open_table(file).read_all()
                batches, total = table.to_batches(max_chunksize=256), table.num_rows
            number = 0
            for batch in batches:
                names = batch.schema.names
                for row in zip(*map(cells, batch.columns), strict=True):
                    number += 1
                    size = sum(len(v if isinstance(v, str | bytes) else str(v)) for v in row)
                    yield Record(number, dict(zip(names, row, strict=True)), size, number / total)
    except (pyarrow.ArrowException, ValueError) as error:
        raise InputError(f"{path}: is not a whole {suffix(path)[1:]} file: {error}") from None
