"""A series may be moved, though its runs have stored paths to their own and each other's files."""

import re
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

Record = TypeVar("Record", bound=BaseModel)

RUN = r"run-\d+"


def is_numbered(path: Path) -> bool:
    return bool(re.fullmatch(RUN, path.name))


def relocated(record: Record, before: Path, now: Path) -> Record:
    """For a record that was written when the run was at `before`."""
    if before == now or before.name != now.name:
        return record
    inside = re.compile(rf"{re.escape(str(before.parent))}/(({RUN})(/.*)?)")

    def moved(value: Any) -> Any:
        if isinstance(value, BaseModel):
            changed = {name: moved(getattr(value, name)) for name in value.model_fields_set}
            return value.model_copy(update=changed)
        if isinstance(value, list):
            return list(map(moved, value))
        match = isinstance(value, str | Path) and inside.fullmatch(str(value))
        if match and (now.parent / match[2]).exists():
            return type(value)(now.parent / match[1])
        return value

    result: Record = moved(record)
    return result
