"""The warnings of a run's stages, stored as they are emitted."""

from contextlib import suppress
from typing import Literal

from pydantic import BaseModel

from launcher.events import Event, Listener, Warned
from launcher.migrations.logs import printed_warnings
from launcher.runs import logs
from launcher.runs.folder import RunFolder

RECORD = "warnings"


class StageWarnings(BaseModel):
    format: Literal[1] = 1
    messages: list[str]


def read(run: RunFolder) -> list[str]:
    """Those of the checks, and of the stages since."""
    plan = run.stored_plan()
    return list(dict.fromkeys([*(plan.warnings if plan else []), *of_stages(run)]))


def of_stages(run: RunFolder) -> list[str]:
    record = run.read(RECORD, StageWarnings)
    return record.messages if record else printed_warnings(logs.files(run, [0]))


def store(run: RunFolder, *new: str) -> None:
    """Add these. Without any, it only sees to it that the run has the record."""
    run.write(RECORD, StageWarnings(messages=list(dict.fromkeys([*of_stages(run), *new]))))


def recorder(run: RunFolder) -> Listener:
    """For one process at a time: a stage's own, or rank 0 while its supervisor waits."""

    def record(event: Event) -> None:
        # Writing would bring back the folder of a run that was moved away.
        if isinstance(event, Warned) and run.state.is_dir():
            with suppress(OSError):  # A full disk must not turn a warning into a failure.
                store(run, event.message)

    return record
