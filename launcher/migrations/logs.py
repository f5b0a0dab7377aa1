"""Runs from before warnings were stored, which have them only in their logs."""

from collections.abc import Iterable
from pathlib import Path

_PREFIX = "warning: "


def printed_warnings(logs: Iterable[Path]) -> list[str]:
    found: list[str] = []
    for path in logs:
        with path.open(errors="replace") as lines:
            found += (one.removeprefix(_PREFIX).strip() for one in lines if one.startswith(_PREFIX))
    return found
