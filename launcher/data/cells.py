"""The values of a record, as the kind that is needed, or why the row is bad."""

import ast
import json
import math
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from typing import Any

from launcher.data.formats import Spelt, Unreadable, parse_float

_KINDS = {dict: "an object", list: "a list", str: "text", type(None): "null"}
_TRUTHS = dict.fromkeys(("true", "t", "yes", "y", "on", "wahr", "vrai", "verdadero"), True)
_TRUTHS |= dict.fromkeys(("false", "f", "no", "n", "off", "falsch", "faux", "falso"), False)
_MISSING = ("", "[]", "{}", "nan", "null", "none", "n/a", "na", "<na>", "#n/a")
_DECODER = json.JSONDecoder(parse_float=parse_float)


class BadRow(Exception):
    """What is wrong with a row. The caller knows where it is."""


class UnknownColumns(BadRow):
    """Likely to be the same for every row of the file."""

    def __init__(
        self, text: str, columns: dict[str, str] | None = None, ignore: list[str] | None = None
    ) -> None:
        """With the `data.columns` and the `data.ignore_columns` that its text suggests."""
        super().__init__(text)
        self.columns, self.ignore = columns, ignore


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
    if not isinstance(value, str):
        if isinstance(value, Spelt):
            return value.text
        if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
            return json.dumps(value)
        raise BadRow(f'"{name}" must be text, but is {_kind(value)}.')
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise BadRow(f'"{name}" holds half of a character ({value[error.start]!a}).') from None
    return value


def is_blank(value: Any) -> bool:
    """Whether a cell that is not itself text to train on is empty, as tables write that too."""
    if isinstance(value, str):
        return len(value) < 100 and value.strip().lower() in _MISSING
    return value is None or (isinstance(value, list | dict | bytes) and not value)


def number(value: Any) -> float | None:
    with suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(amount := float(value.replace(",", ".") if type(value) is str else value)):
            return amount
    return None


def truth(value: Any) -> bool | None:
    """Yes or no, as JSON, Python and spreadsheets write them; nothing for any other value."""
    if isinstance(value, str) and (word := value.strip().lower()) in _TRUTHS:
        return _TRUTHS[word]
    return bool(amount) if (amount := number(value)) in (0, 1) else None


def decoded(value: Any, kind: type, name: str) -> Any:
    """A list or object, which tables and OpenAI's tool calls hold as JSON text."""
    if isinstance(value, str):
        try:
            value = _DECODER.decode(value)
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
        for read in (_DECODER.decode, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                if isinstance(items := read(value.strip()), list):
                    return items
    return value


def _kind(value: Any) -> str:
    if isinstance(value, Unreadable):
        return value.reason
    return _KINDS.get(type(value), repr(value)[:40])
