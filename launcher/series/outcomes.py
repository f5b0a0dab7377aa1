"""What became of runs, and telling people of it once.

Only `retrain` tells: it has the config's secrets, and compute nodes may have no network.
"""

import json
import os
import shlex
import subprocess
import time
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from launcher import shell
from launcher.config.series import Retrain
from launcher.runs.status import Status
from launcher.series.folder import Entry, Failure, Series, Verdict

_SECONDS = 30
_TRIES = 3


class Outcome(BaseModel):
    """What a webhook and `retrain.notify` get."""

    event: Literal["promoted", "rejected", "rolled back", "failed"]
    text: str
    """One line for people. Slack and Mattermost show this key."""
    series: str
    run: str | None = None
    current: str | None
    verdict: Verdict | None = None


def note_failure(series: Series, now: Status) -> None:
    if now.state in ("failed", "stopped"):
        with series.editing() as history:
            entry = history[Path(now.run).name]
            if not any(known.submission == entry.submissions for known in entry.failures):
                text = f"{now.state} in {now.stage}: {now.error or now.reason}"
                text += f" (see {now.log})" if now.log else ""
                entry.failures.append(Failure(submission=entry.submissions, text=text))


def given_up(series: Series, entry: Entry) -> str:
    again = shlex.quote(str(series.run(entry.name).config_file))
    return (
        f"{entry.name} came no further in {entry.in_vain + 1} submissions, so it waits for other "
        f"data or settings. It {series.history()[entry.name].failures[-1].text}. Once that is "
        f"mended, continue it with: python -m launcher submit {again}"
    )


def refusal(series: Series, text: str) -> Outcome:
    """For a tick that could not start a run."""
    text = f"{series.path}: no run was started: {text}"
    return Outcome(event="failed", text=text, series=str(series.path), current=series.current())


def untold(series: Series) -> list[Outcome]:
    """Each outcome is returned to one caller only."""
    if not any(map(_news, series.history().runs)):
        return []
    with series.editing() as history:
        news = [(entry, *one) for entry in history.runs for one in _news(entry)]
        for entry in history.runs:
            entry.told = entry.outcome
            for failure in entry.failures:
                failure.told = True
    return [
        Outcome.model_validate(
            {
                "event": event,
                "text": f"{series.path}: {entry.name} {text}",
                "series": str(series.path),
                "run": entry.name,
                "current": series.current(),
                "verdict": entry.verdict,
            }
        )
        for entry, event, text in news
    ]


def _news(entry: Entry) -> list[tuple[str, str]]:
    news = [("failed", failure.text) for failure in entry.failures if not failure.told]
    if entry.outcome and entry.outcome != entry.told:
        why = f" to {entry.against}" if entry.outcome == "rolled back" else f": {entry.verdict}"
        news.append((entry.outcome, f"was {entry.outcome}{why}"))
    return news


def tell(outcome: Outcome, settings: Retrain) -> list[str]:
    """Returns warnings: a messenger's failure is not the run's."""
    body, warnings = json.dumps(outcome.model_dump(mode="json")).encode(), []
    if settings.webhook and (problem := _post(settings.webhook, body)):
        warnings.append(f"retrain.webhook was not told ({problem}): {outcome.text}")
    if settings.notify:
        try:
            subprocess.run(
                shell.strictly(settings.notify.run),
                cwd=settings.notify.folder,
                env=os.environ | {"LAUNCHER_EVENT": outcome.event, "LAUNCHER_TEXT": outcome.text},
                input=body + b"\n",
                stdout=subprocess.DEVNULL,
                timeout=_SECONDS * _TRIES,
                check=True,
            )
        except (OSError, subprocess.SubprocessError) as error:
            # The exception's text would repeat the command, which may hold a secret.
            problem = str(getattr(error, "returncode", type(error).__name__))
            warnings.append(f"retrain.notify failed ({problem}): {outcome.text}")
    return warnings


def _post(url: str, body: bytes) -> str | None:
    """What went wrong, in words that do not hold the URL."""
    from http.client import HTTPException
    from urllib.error import HTTPError
    from urllib.request import Request, urlopen

    for attempt in range(_TRIES):
        time.sleep(attempt)
        try:
            urlopen(Request(url, body, {"Content-Type": "application/json"}), timeout=10).close()
            return None
        except HTTPError as error:
            problem = f"HTTP {error.code}"
            if error.code < 500 and error.code != 429:
                break
        except (OSError, ValueError, HTTPException) as error:
            problem = type(getattr(error, "reason", error)).__name__
    return problem
