"""A series may be moved, though its runs have stored paths to their own and each other's files."""

import os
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

    def moved(value: Any) -> Any:
        if isinstance(value, BaseModel):
            changed = {name: moved(getattr(value, name)) for name in value.model_fields_set}
            return value.model_copy(update=changed)
        if isinstance(value, list):
            return list(map(moved, value))
        if isinstance(value, str | Path) and str(value).startswith("/"):
            place = os.path.normpath(now / os.path.relpath(value, before))
            # A copy of the series has its own runs. What lay beside it may have come along.
            run = re.match(rf"{re.escape(str(before.parent))}/({RUN})(/|$)", str(value))
            if (run and (now.parent / run[1]).exists()) or (
                not os.path.lexists(value) and os.path.lexists(place)
            ):
                return type(value)(place)
        return value

    result: Record = moved(record)
    return result
