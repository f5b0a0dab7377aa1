"""What a trial's folder says of it at one step."""

import math
from collections.abc import Mapping
from typing import Literal

from launcher.runs import delivery, metrics, pausing
from launcher.runs.folder import RunFolder
from launcher.runs.records import Fault
from launcher.runs.sweep import SweepFolder, Trial

Score = float | Literal["due", "failed", "unscored"]
"""`due` has still to get there, and `unscored` got there without being measured."""

_NOT_ITS_FAULT = ("stop", "lost", "node", "communication")


def at(sweep: SweepFolder, trial: Trial, step: int | None, metric: str | None) -> Score:
    """Without a `step`, that of its result."""
    run = sweep.trial(trial.name)
    if step and (figures := pausing.evaluations(run).get(step)):
        return _figure(figures, metric)
    if run.record("train").state == "completed":
        return _of_result(run, step, metric)
    if step and run.saved_step() > step:
        return "unscored"
    if run.is_cancelled() and not sweep.is_cancelled():
        return "failed"  # The user has taken it out.
    fault = failure(run)
    return "failed" if fault and fault.time != trial.retried else "due"


def _of_result(run: RunFolder, step: int | None, metric: str | None) -> Score:
    """A trial that has ended before a rung, as by early stopping, is judged there by its result."""
    if delivered := delivery.read(run):
        if step and delivered.last_step > step:
            return "unscored"
        return _figure(metrics.evaluation_at(run.metrics, delivered.step) or {}, metric)
    finished = run.rounds.finished()
    return _figure(finished[-1].evaluation if finished else {}, metric)


def _figure(figures: Mapping[str, float], metric: str | None) -> Score:
    if (value := figures.get(f"eval_{metric}")) is None:
        return "unscored"
    return float(value) if math.isfinite(value) else "failed"


def failure(run: RunFolder) -> Fault | None:
    """Why its training has failed, unless that says nothing against its settings."""
    record = run.record("train")
    fault = record.fault if record.state == "failed" else None
    return fault if fault and fault.kind not in _NOT_ITS_FAULT else None


def why_all_failed(sweep: SweepFolder) -> str:
    runs = sweep.runs()
    run = next(filter(failure, runs), None)
    if not run:
        return "Every trial was cancelled. Give the same command again to resume."
    what = "Every trial has failed" if all(map(failure, runs)) else "Every setting has failed"
    return f"{what}, such as {run.path.name}: {failure(run)}"
