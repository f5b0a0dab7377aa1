"""Checking a sweep, and then queueing it or carrying it out on this machine."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from launcher.api import progress
from launcher.api.reporting import Reporter
from launcher.api.workflows import check as single
from launcher.api.workflows.submit import DryRun
from launcher.runs.folder import RunFolder
from launcher.stages import requests
from launcher.sweeps import checking, claiming, local, rounds
from launcher.sweeps.checking import SweepReport
from launcher.sweeps.decision import decide
from launcher.sweeps.loading import LoadedSweep
from launcher.sweeps.slurm import submission
from launcher.sweeps.status import SweepStatus, is_under_way, sweep_status


@dataclass(frozen=True)
class SweepPlan:
    report: SweepReport
    layout: submission.JobLayout | None
    """Its jobs, if it has a `slurm:` section."""

    @property
    def warnings(self) -> list[str]:
        return [*self.report.record.warnings, *(self.layout.warnings if self.layout else ())]


def check(sweep: LoadedSweep, restart: bool) -> SweepPlan:
    report = checking.check(sweep, restart)
    if not sweep.on_slurm:
        return SweepPlan(report, None)
    record = report.record
    sizes = rounds.sizes(record) if restart else rounds.rounds_left(sweep.folder, record)
    return SweepPlan(report, _layout(sweep, report, sizes))


def _layout(sweep: LoadedSweep, report: SweepReport, sizes: list[int]) -> submission.JobLayout:
    pairs = zip(sweep.trials, report.reports, strict=True)
    trials = [submission.CheckedTrial(trial.loaded.config, own) for trial, own in pairs]
    return submission.lay_out(sweep.folder.path, trials, sizes, sweep.swept.settings)


def submit(
    sweep: LoadedSweep,
    reporter: Reporter,
    show: Callable[[SweepPlan], None],
    *,
    restart: bool = False,
    dry_run: bool = False,
) -> SweepStatus | DryRun:
    """A sweep that is under way is left as it is, and gives its status even in a dry run."""
    folder = sweep.folder
    if not restart and _is_left_alone(sweep, reporter):
        return sweep_status(folder)
    show(plan := check(sweep, restart))
    if dry_run:
        stages = requests.stages(sweep.trials[0].loaded.config, plan.report.reports[0].plan)
        return DryRun(stages, submission.scripts(plan.layout) if plan.layout else {})
    with ExitStack() as held:
        with folder.submitting():
            if not restart and _is_left_alone(sweep, reporter):
                return sweep_status(folder)
            claiming.store(sweep, plan.report, restart)
            if rounds.is_done(folder):
                folder.link_best(decide(folder).winner)
                reporter.say("This sweep has nothing left to run.")
                return sweep_status(folder)
            if plan.layout:
                _queue(sweep, plan.report, plan.layout, reporter)
            else:
                held.enter_context(folder.working())
        if not plan.layout:
            local.carry_out(folder, partial(_watching, reporter))
    return sweep_status(folder)


def _queue(
    sweep: LoadedSweep, report: SweepReport, layout: submission.JobLayout, reporter: Reporter
) -> None:
    shown = list(layout.warnings)
    # Storing has given failed and cancelled trials another turn.
    if (sizes := rounds.rounds_left(sweep.folder, report.record)) != layout.planner.rounds:
        layout = _layout(sweep, report, sizes)
    submission.queue(layout)
    for warning in layout.warnings:
        if warning not in shown:
            reporter.warn(warning)


def _is_left_alone(sweep: LoadedSweep, reporter: Reporter) -> bool:
    if not (sweep.folder.exists() and is_under_way(sweep.folder)):
        return False
    claiming.refuse_conflicts(sweep, None, False)
    reporter.say("This sweep is already under way, so nothing was changed.")
    if {one.name for one in sweep.trials} != {one.name for one in sweep.folder.record().trials}:
        reporter.warn("Its trials are not this config's. Submit that again once it has ended.")
    return True


@contextmanager
def _watching(reporter: Reporter, run: RunFolder, step: int | None) -> Iterator[None]:
    goal = f"to step {step}" if step else "to its end"
    reporter.say(f"{run.path.name}: {'has won' if run.result.exists() else goal}")
    with progress.watching(run, reporter):
        yield


def warn_of(reporter: Reporter, plan: SweepPlan) -> None:
    for warning in plan.warnings:
        reporter.warn(warning)


def public(plan: SweepPlan) -> dict[str, Any]:
    """What `check --json` prints: the first trial's plan, with the sweep's keys added."""
    report, record = plan.report, plan.report.record
    trials = [
        {"name": trial.name, "settings": trial.values, "rungs": trial.rungs} | single.public(own)
        for trial, own in zip(record.trials, report.reports, strict=True)
    ]
    sweep = {
        "keys": record.keys,
        "metric": record.metric and f"eval_{record.metric}",
        "rungs": record.rungs,
        "rounds": rounds.sizes(record),
        "steps": report.steps,
        "full_steps": report.full_steps,
    }
    first = single.public(report.reports[0])
    return first | {"sweep": sweep, "trials": trials, "warnings": plan.warnings}
