"""`launcher.compare` and `launcher.clean`. They are light enough for the user's own process."""

import os
from collections.abc import Sequence
from pathlib import Path

from launcher.api.workflows import clean as cleaning
from launcher.api.workflows import compare as comparing
from launcher.cleaning.items import Cleaning
from launcher.errors import RunError, as_run_errors
from launcher.experiments.comparison import Leaderboard

RunsPath = str | os.PathLike[str]


@as_run_errors()
def compare(path: RunsPath, *more: RunsPath, metric: str | None = None) -> Leaderboard:
    """Rank the runs at or below these paths. It has the keys of `compare --json` as attributes."""
    return comparing.compare([Path(one) for one in (path, *more)], metric)


@as_run_errors()
def clean(
    path: RunsPath,
    *more: RunsPath,
    yes: bool = False,
    only: str | Sequence[str] | None = None,
    unfinished: bool = False,
    unused_days: float = cleaning.UNUSED_DAYS,
) -> Cleaning:
    """Say what can go of the runs at or below these paths, and with `yes`, delete it."""
    kinds = [only] if isinstance(only, str) else only or []
    cleaner = cleaning.cleaner([Path(one) for one in (path, *more)], kinds, unfinished, unused_days)
    found = cleaner.look()
    if yes:
        cleaner.free(found)
    if found.errors:
        raise RunError("\n".join(found.errors))
    return found
