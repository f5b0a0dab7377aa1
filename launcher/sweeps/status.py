"""A sweep's state, and how its trials stand."""

from typing import Any

from pydantic import BaseModel

from launcher.runs import length, metrics
from launcher.runs.folder import RunFolder
from launcher.runs.records import State
from launcher.runs.sweep import SweepFolder, SweepRecord, Trial
from launcher.stages.status import ExportStatus, status
from launcher.stages.stored_jobs import CannotTell, JobSurvey
from launcher.sweeps import rounds, scores
from launcher.sweeps.decision import RungDecision, Standing, decide
from launcher.sweeps.slurm import control

_AGAIN = "Give the same command again to resume."


class TrialStatus(BaseModel):
    name: str
    run: str
    settings: dict[str, Any]
    """Its values of the swept keys."""
    state: State
    reason: str | None
    step: int
    steps: int
    score: float | None
    """The sweep's metric where the trial was last judged: at a rung, or at its end."""


class SettingStatus(BaseModel):
    """Trials that differ only in their seed."""

    name: str
    trials: list[str]
    mean: float | None
    spread: float | None
    """The standard deviation, where there are several seeds."""


class SweepStatus(BaseModel):
    """What `submit --json` prints for a sweep."""

    run: str
    state: State
    reason: str | None = None
    keys: list[str]
    metric: str | None
    rungs: list[float]
    best: str | None = None
    """The winner's folder."""
    adapter: str | None = None
    model: str | None = None
    merged: str | None = None
    exports: list[ExportStatus] = []
    trials: list[TrialStatus]
    """The best first, like `settings`."""
    settings: list[SettingStatus]
    error: str | None = None
    advice: str | None = None
    log: str | None = None
    warnings: list[str]

    @property
    def active(self) -> bool:
        return self.state in ("pending", "running")


def is_under_way(sweep: SweepFolder, survey: JobSurvey | None = None) -> bool:
    """Raises CannotTell."""
    return sweep.is_worked_on() or control.is_under_way(sweep.path, survey)


def sweep_status(sweep: SweepFolder, survey: JobSurvey | None = None) -> SweepStatus:
    """Sweeps and runs that share a survey share one question to Slurm."""
    record = sweep.record()
    survey, warnings = survey or JobSurvey(sweep.runs()), list(record.warnings)
    control.include(survey, sweep.path)
    try:
        active = is_under_way(sweep, survey)
    except CannotTell as unknown:
        active = True
        warnings.append(str(unknown))
    decision = decide(sweep)
    trials = [
        _trial(sweep, record, record.trial(name), standing, active, survey)
        for standing in decision.standings
        for name in standing.trials
    ]
    now = SweepStatus(
        run=str(sweep.path),
        state="running" if any(trial.state == "running" for trial in trials) else "pending",
        keys=record.keys,
        metric=record.metric and f"eval_{record.metric}",
        rungs=record.rungs,
        trials=trials,
        settings=[
            SettingStatus(name=one.setting, trials=one.trials, mean=one.mean, spread=one.spread)
            for one in decision.standings
        ],
        warnings=warnings,
    )
    # An extended trial's result no longer says how it stood, so the link has the last word.
    extended = [run.path.name for run in sweep.runs() if length.extension(run)]
    now.warnings += (f"The trial {name} was extended beyond the others." for name in extended)
    if (winner := sweep.winner()) and (extended or winner.path.name == decision.winner):
        _add_winner(now, winner, active, survey)
    elif not active:
        _add_ending(now, sweep, decision)
    failed = [trial.name for trial in trials if trial.state == "failed"]
    if failed and not decision.failed:
        now.warnings.append(f"{len(failed)} of {len(trials)} trials failed, such as {failed[0]}.")
    return now


def _add_winner(now: SweepStatus, run: RunFolder, active: bool, survey: JobSurvey) -> None:
    own = status(run, survey=survey)
    now.best, now.adapter, now.model, now.merged = own.run, own.adapter, own.model, own.merged
    now.state, now.reason, now.exports = own.state, own.reason, own.exports
    now.error, now.advice, now.log = own.error, own.advice, own.log
    if own.state == "completed" and (never := rounds.never_given(run)):
        now.state = "running" if active else "stopped"
        now.reason, now.advice = (
            f"the winner's {never[0]} has not begun",
            None if active else _AGAIN,
        )
    if own.worse_than_start:
        now.warnings.append(f"Even in the best trial, {own.worse_than_start}.")


def _add_ending(now: SweepStatus, sweep: SweepFolder, decision: RungDecision) -> None:
    due = {one.name for one in decision.due}
    if decision.failed:
        now.state, now.error = "failed", scores.why_all_failed(sweep)
    elif not (due or decision.winner):
        now.state, now.reason = "completed", "no winner is picked"
    elif lost := [one for one in now.trials if one.name in due and one.state == "failed"]:
        now.state, now.advice = "failed", _AGAIN
        now.error = f"The trial {lost[0].name} cannot be judged yet: {lost[0].reason}"
    else:
        now.state, now.advice = "stopped", _AGAIN
        now.reason = "cancelled" if sweep.is_cancelled() else "it is not decided yet"


def _trial(
    sweep: SweepFolder,
    record: SweepRecord,
    trial: Trial,
    standing: Standing,
    active: bool,
    survey: JobSurvey,
) -> TrialStatus:
    state: State = "stopped"
    run, reason, steps = sweep.trial(trial.name), None, trial.steps
    if run.exists():
        own = status(run, survey=survey)
        state, reason, steps = own.state, own.error or own.reason, own.steps or steps
    score = scores.at(sweep, trial, trial.step_at(standing.rung), record.metric)
    if (failure := scores.failure(run)) and failure.is_divergence:
        reason = "diverged"
    elif state == "stopped" and standing.fate == "stopped":
        reason = f"lost at rung {standing.rung + 1}"
    elif state == "stopped" and active and standing.fate != "failed":
        state, reason = (
            "pending",
            "waits for its turn" if score == "due" else "waits for the others",
        )
    elif state == "completed" and standing.fate == "stopped":
        reason = f"lost at rung {standing.rung + 1}, and is judged there"
    return TrialStatus(
        name=trial.name,
        run=str(run.path),
        settings=trial.values,
        state=state,
        reason=reason,
        step=metrics.progress(run.metrics).step,
        steps=steps,
        score=score if isinstance(score, float) else None,
    )
