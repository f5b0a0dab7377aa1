"""The values of a record, as the kind that is needed, or why the row is bad."""

import ast
import json
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from typing import Any

from launcher.data.formats import Unreadable

_KINDS = {dict: "an object", list: "a list", str: "text", type(None): "null"}


class BadRow(Exception):
    """What is wrong with a row. The caller knows where it is."""


class UnknownColumns(BadRow):
    """Likely to be the same for every row of the file."""


def fold(name: str) -> str:
    return name.strip().lower()


def shown(names: Iterable[str]) -> str:
    """A row's columns, for a message."""
    quoted = (json.dumps(name[:40], ensure_ascii=False) for name in islice(names, 20))
    return ", ".join(quoted) or "none"


def as_object(record: Any) -> dict[str, Any]:
    if isinstance(record, Unreadable):
        raise BadRow(record.reason)
    if not isinstance(record, dict):
        raise BadRow(f"a row must be an object with named columns, but this is {_kind(record)}.")
    return record


def as_text(value: Any, name: str) -> str:
    if isinstance(value, int | float):
        return json.dumps(value)
    if not isinstance(value, str):
        raise BadRow(f'"{name}" must be text, but is {_kind(value)}.')
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise BadRow(f'"{name}" holds half of a character ({value[error.start]!a}).') from None
    return value


def decoded(value: Any, kind: type, name: str) -> Any:
    """A list or object, which tables and OpenAI's tool calls hold as JSON text."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise BadRow(
                f"{name} must be {_KINDS[kind]}, but is not valid JSON: {error}."
            ) from None
    if not isinstance(value, kind):
        raise BadRow(f"{name} must be {_KINDS[kind]}, but is {_kind(value)}.")
    return value


def listed(value: Any) -> Any:
    """The list that a table's cell spells out, as JSON or as pandas writes it; else the value."""
    if isinstance(value, str) and value.strip()[:1] + value.strip()[-1:] == "[]":
        for read in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                if isinstance(items := read(value.strip()), list):
                    return items
    return value


def _kind(value: Any) -> str:
    return _KINDS.get(type(value), repr(value)[:40])
