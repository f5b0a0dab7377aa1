"""What a run has delivered, at what cost, and how it ended."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from launcher import manifest
from launcher.config.schema import Config
from launcher.errors import InputError, explained
from launcher.evaluation import results
from launcher.runs import pausing
from launcher.runs.folder import RunFolder
from launcher.runs.plan import Plan
from launcher.stages.status import Status, status
from launcher.stages.stored_jobs import JobSurvey

LOSS = "eval_loss"

Outcome = Literal[
    "finished", "running", "pending", "paused", "stopped", "diverged", "failed", "damaged"
]
"""Of training. A `paused` run stands at a rung of its sweep."""


@dataclass
class RunSummary:
    run: RunFolder
    outcome: Outcome
    note: str | None = None
    """Why it waits or ended early, or what is wrong with it, in one line."""
    status: Status | None = None
    """None if the run's records cannot be read."""
    metrics: dict[str, float] = field(default_factory=dict)
    """The held-out figures, such as `eval_loss`: the result's, and without one the newest."""
    eval_step: int | None = None
    """The step at which they were measured."""
    gpu_hours: float = 0

    @cached_property
    def config(self) -> Config | None:
        try:
            return self.run.config()
        except (InputError, OSError):
            return None

    @cached_property
    def plan(self) -> Plan | None:
        try:
            return self.run.stored_plan()
        except (InputError, OSError):
            return None


def summarize(run: RunFolder, survey: JobSurvey | None = None) -> RunSummary:
    """A run that cannot be read is `damaged`, so that it keeps no other from being shown."""
    try:
        now = status(run, survey=survey)
    except (InputError, OSError) as error:
        why = error.problems[0] if isinstance(error, InputError) else explained(error)
        return RunSummary(run, "damaged", why)
    note = (now.error or now.reason or now.worse_than_start or "").partition("\n")[0]
    # The cause has to fit on a line. The run's own status says on which rank it arose.
    note = re.sub(r"^rank \d+ on \S+: ", "", note)
    outcome = _outcome(run, now)
    metrics = dict(now.eval_metrics)
    metrics |= {name: value for name, value in _evaluated(run, now).items() if name not in metrics}
    return RunSummary(run, outcome, note or None, now, metrics, now.eval_step, now.gpu_hours)


def summarize_all(runs: Iterable[RunFolder], survey: JobSurvey | None = None) -> list[RunSummary]:
    """With one question to Slurm, and without reading weights that nobody has written to.

    A `survey` must have been made of these runs.
    """
    runs = list(runs)
    survey = survey or JobSurvey(runs)
    with manifest.trusting_times():
        return [summarize(run, survey) for run in runs]


def _evaluated(run: RunFolder, now: Status) -> dict[str, float]:
    """By the evaluate stage, such as `exact_match`. The command may have been given other rows."""
    is_done = any((stage.name, stage.state) == ("evaluate", "completed") for stage in now.stages)
    evaluation = results.read(run, results.OF_STAGE) if is_done else None
    own = evaluation.metrics.get("candidate", {}) if evaluation else {}
    return {f"eval_{name}": value for name, value in own.items()}


def _outcome(run: RunFolder, now: Status) -> Outcome:
    if now.result_step is not None:
        return "finished"
    if now.state == "failed":
        record = run.record(now.stage)
        if record.state == "completed":
            return "damaged"
        return "diverged" if record.fault and record.fault.is_divergence else "failed"
    if now.state == "stopped" and pausing.reached(run):
        return "paused"
    return "finished" if now.state == "completed" else now.state
