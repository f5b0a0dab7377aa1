"""The rows of a corpus."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from launcher.data import columns as find_columns
from launcher.data.cells import BadRow, UnknownColumns, as_object, as_text, shown
from launcher.data.formats import Record
from launcher.errors import InputError

_NAMES = {
    "text": ("text", "contents", "content", "passage", "document", "body"),
    "title": ("title",),
    "id": ("id", "_id", "docid", "doc_id", "pid"),
}


class CorpusPassage(NamedTuple):
    text: str
    """After its title, as BEIR joins them."""
    body: str
    """Rows may give it without the title."""
    id: str | None


def is_header(names: Iterable[str], columns: dict[str, str]) -> bool:
    return "text" in find_columns.find(names, _NAMES, columns)


def parse(value: Any, columns: dict[str, str]) -> CorpusPassage:
    record = as_object(value)
    names = find_columns.find(record, _NAMES, columns)
    if "text" not in names:
        raise UnknownColumns(
            f'a corpus needs a "text", but the columns are {shown(record)}. Name it, as in '
            "data.corpus: {path: ..., columns: {text: NAME}}."
        )
    filled = {part: name for part, name in names.items() if record[name] is not None}
    cells = {part: as_text(record[name], name) for part, name in filled.items()}
    body, title = cells.get("text", ""), cells.get("title", "").strip()
    return CorpusPassage(f"{title} {body}".strip() if title else body, body, cells.get("id"))


def with_lines(
    records: Iterable[Record], columns: dict[str, str], path: object
) -> Iterator[tuple[int, CorpusPassage]]:
    """Raises `InputError` at the first bad row."""
    for record in records:
        try:
            yield record.line, parse(record.value, columns)
        except BadRow as error:
            raise InputError(f"{path}:{record.line}: {error}") from None
