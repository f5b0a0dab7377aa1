"""Runs of a series that hold no copy of their entry in its history."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from launcher.errors import InputError


def entry(run: Path, current: str | None) -> dict[str, Any]:
    """From its logs. What it was made from is not known, so the next `retrain` trains."""
    log, rival = run / "logs/promote.log", None
    text = log.read_text(errors="replace") if log.is_file() else ""
    outcome = [None, *re.findall(r"^(promoted|rejected): ", text, re.MULTILINE)][-1]
    with suppress(OSError, ValueError, KeyError, TypeError):
        rival = json.loads((run / "state/evaluation.json").read_bytes())["models"]["current"]
    if outcome == "promoted" and not current:
        raise InputError(
            f"{run.parent} has lost both its history and `current`, so it is not known which "
            f"model was served. Link that run again, such as with: ln -s {run.name} current"
        )
    if outcome == "promoted" and (len(run.name), run.name) > (len(str(current)), str(current)):
        outcome = "rolled back"
    return {
        "name": run.name,
        "started": (run / "state").stat().st_mtime,
        "why": "not known",
        "inputs": dict.fromkeys(("data", "base", "settings", "evaluation"), ""),
        "against": rival and Path(rival).name,
        "submissions": 1,
        "outcome": outcome,
        "notified": outcome,
    }
