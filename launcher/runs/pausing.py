"""Telling a run to evaluate, save and stop at a step, as a sweep does at a rung.

The run keeps the schedule of its full length. These evaluations are stored here and not in
metrics.jsonl, so neither `keep_best`, early stopping nor a callback learns of them.
"""

import shlex
from collections.abc import Iterable
from typing import Literal

from pydantic import BaseModel, ConfigDict

from launcher.runs import stored
from launcher.runs.folder import RunFolder
from launcher.runs.records import Fault

Metrics = dict[str, float]


class Pause(BaseModel):
    format: Literal[1] = 1
    evaluate_at: list[int] = []
    """Steps that are evaluated whether or not the run pauses there."""
    step: int | None = None
    reason: str = ""
    """It follows "paused at step N" in the run's status."""


class Evaluations(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    format: Literal[1] = 1
    by_step: dict[int, Metrics] = {}


def pause_at(
    run: RunFolder, step: int | None, reason: str = "", evaluate_at: Iterable[int] = ()
) -> None:
    """For the attempts that start from now on. A run that ends by that step just completes."""
    steps = sorted({*requested(run).evaluate_at, *evaluate_at})
    run.write("pause", Pause(evaluate_at=steps, step=step, reason=reason))


def lift(run: RunFolder) -> None:
    if requested(run).step:
        pause_at(run, None)


def requested(run: RunFolder) -> Pause:
    return run.read("pause", Pause) or Pause()


def evaluations(run: RunFolder) -> dict[int, Metrics]:
    """The held-out metrics at each of those steps so far, under their names in metrics.jsonl."""
    return (run.read("pause-evaluations", Evaluations) or Evaluations()).by_step


def note(run: RunFolder, step: int, metrics: Metrics) -> None:
    run.write("pause-evaluations", Evaluations(by_step=evaluations(run) | {step: metrics}))


def forget(run: RunFolder) -> None:
    stored.remove(run.record_file("pause-evaluations"))


def reached(run: RunFolder) -> Fault | None:
    """What the run stops with, if it has come to its pause."""
    run.is_cancelled()  # This makes NFS look at the records again.
    pause, step = requested(run), run.saved_step()
    if not pause.step or min(step, max(evaluations(run), default=0)) < pause.step:
        return None
    return Fault(
        kind="stop",
        message=f"paused at step {step} {pause.reason}".rstrip(),
        advice=f"To train it to its end: launcher submit {shlex.quote(str(run.config_file))}",
    )
