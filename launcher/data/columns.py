"""Finds the columns of a row, and writes settings that name columns."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from launcher.data.cells import BadRow, UnknownColumns, fold, shown
from launcher.errors import did_you_mean

Names = Mapping[str, Sequence[str]]
"""For each part of a row, its usual names."""


def find(keys: Iterable[str], usual: Names, columns: dict[str, str]) -> dict[str, str]:
    """The row's own name for each part that it has. `columns` are the user's."""
    exact = {key: key for key in keys}
    by_name = {fold(key): key for key in exact} | exact
    given = {part: n if n in exact else fold(n) for part, n in columns.items() if part in usual}
    found = {part: by_name[name] for part, name in given.items() if name in by_name}
    for part, names in usual.items():
        free = [by_name[n] for n in names if n in by_name and by_name[n] not in found.values()]
        if free and part not in found:
            found[part] = free[0]
    return found


def require(
    record: dict[str, Any], usual: Names, columns: dict[str, str], needed: Sequence[str]
) -> dict[str, str]:
    names = find((key for key, value in record.items() if value is not None), usual, columns)
    for part in needed:
        if part in names:
            continue
        if name := find(record, usual, columns).get(part):
            raise BadRow(f'"{name}" is null.')
        wanted = columns.get(part, part)
        raise UnknownColumns(
            f'the row has no "{wanted}": its columns are {shown(record)}.'
            f"{did_you_mean(wanted, record)} If it has another name, set data.columns.{part}.",
            columns | {one: "NAME" for one in needed if one not in names},
        )
    return names


def columns_line(names: Mapping[str, str]) -> str:
    """The setting, to be pasted into a config."""
    return f"columns: {{{', '.join(f'{part}: {spelt(name)}' for part, name in names.items())}}}"


def spelt(name: str) -> str:
    """A column's name as YAML reads it."""
    is_plain = re.fullmatch(r"(?!(true|false|null|yes|no|on|off)$)[^\W\d][\w.]*", name.lower())
    return name if is_plain else json.dumps(name[:100], ensure_ascii=False)
