"""Runs of a series that hold no copy of their entry in its history."""

import re
from pathlib import Path

from launcher.errors import InputError
from launcher.evaluation.results import OF_STAGE, read
from launcher.runs.folder import RunFolder
from launcher.series.history import Entry, Inputs


def entry(run: RunFolder, current: str | None) -> Entry:
    """From its logs. What it was made from is not known, so the next tick trains."""
    log, evaluation = run.stage_log("promote"), read(run, OF_STAGE)
    text = log.read_text(errors="replace") if log.is_file() else ""
    outcome = ["", *re.findall(r"^(promoted|rejected): ", text, re.MULTILINE)][-1] or None
    rival = evaluation and evaluation.models.get("current")
    found = Entry(
        name=run.path.name,
        started=run.state.stat().st_mtime,
        why="not known",
        inputs=Inputs(data="", base="", settings="", judging=""),
        against=Path(rival).name if rival else None,
        submissions=1,
    )
    if outcome == "promoted" and not current:
        raise InputError(
            f"{run.path.parent} has lost both its history and `current`, so it is not known which "
            f"model was served. Link that run again, such as with: ln -s {run.path.name} current"
        )
    if outcome == "promoted":
        is_later = (len(found.name), found.name) > (len(str(current)), str(current))
        found.outcome = "rolled back" if is_later else "promoted"
    elif outcome:
        found.outcome = "rejected"
    found.told = found.outcome
    return found
