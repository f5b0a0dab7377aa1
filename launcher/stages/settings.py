"""A config as it applies to the folder that it names."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from launcher.config.loading import Loaded, load
from launcher.errors import InputError
from launcher.migrations import defaults
from launcher.runs.folder import RunFolder
from launcher.series.folder import Series

if TYPE_CHECKING:
    from launcher.checks.report import CheckReport


def load_run(path: Path, overrides: Sequence[str] = (), restart: bool = False) -> Loaded:
    loaded = load(path, overrides)
    output = loaded.config.output
    if newest := next(Series(output).newest_first(), None):
        return as_begun(loaded, newest, series=True)
    return loaded if restart else as_begun(loaded, RunFolder(output))


def as_begun(loaded: Loaded, run: RunFolder, series: bool = False) -> Loaded:
    """With the defaults of the release that began the run."""
    try:
        plan, begun = run.plan(), run.config()
    except InputError:
        return loaded
    return loaded if plan.defaults > 1 else defaults.kept_from(begun, loaded, series)


def note_kept(loaded: Loaded, report: "CheckReport") -> None:
    if loaded.kept is not None:
        report.plan.defaults = 1
    if loaded.kept:
        keys = ", ".join(f"{key}: {json.dumps(value)}" for key, value in loaded.kept.items())
        report.data.notes.append(
            f"An earlier launcher began this, and its defaults stay: {keys}. See CHANGELOG.md."
        )
