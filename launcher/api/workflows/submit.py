"""Checking a run, and then queueing it or carrying it out on this machine."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from launcher.api import progress
from launcher.api.reporting import Reporter
from launcher.cluster import topology
from launcher.cluster.scripts import script
from launcher.cluster.standby import Standby
from launcher.config.layers import ConfigSource, Override
from launcher.config.loading import Loaded
from launcher.errors import InputError, RunError
from launcher.runs import delivery, length
from launcher.runs.folder import RunFolder
from launcher.runs.plan import Topology
from launcher.stages import claim, execute, extension, requests, submission
from launcher.stages.settings import load_run
from launcher.stages.status import Status, status
from launcher.stages.train import train

if TYPE_CHECKING:
    from launcher.checks.report import CheckReport


@dataclass(frozen=True)
class Submitted:
    run: RunFolder
    status: Status
    on_slurm: bool
    """If not, the run has ended, unless another process on this machine carries it out."""


@dataclass(frozen=True)
class DryRun:
    stages: list[str]
    scripts: dict[str, str]
    """The batch script of each job. There are none without Slurm."""


def submit(
    config: ConfigSource,
    overrides: Sequence[Override],
    reporter: Reporter,
    *,
    restart: bool = False,
    extend: bool = False,
    dry_run: bool = False,
) -> Submitted | DryRun:
    """A run that is under way is left as it is, and is `Submitted` even in a dry run."""
    loaded = load_run(config, overrides, restart, extend)
    with Standby("launcher.stages.rank", None if dry_run else _ahead(loaded, restart)) as standby:
        return _submit(loaded, reporter, standby, restart, dry_run)


def _ahead(loaded: Loaded, restart: bool) -> Topology | None:
    """The ranks that this machine is likely to need once the checks have passed."""
    with suppress(InputError, RunError, OSError):  # The checks report it, with all else.
        run = RunFolder(loaded.config.output)
        trains = restart or not length.is_trained(run) or extension.begins(run, loaded)
        if trains and not loaded.config.slurm:
            return topology.planned(loaded.config)
    return None


def _submit(
    loaded: Loaded, reporter: Reporter, standby: Standby, restart: bool, dry_run: bool
) -> Submitted | DryRun:
    run, on_slurm = RunFolder(loaded.config.output), bool(loaded.config.slurm)
    try:
        report = claim.checked(loaded, restart)
        stages = requests.stages(loaded.config, report.plan)
        wanted = submission.job_requests(loaded.config, report, stages) if on_slurm else []
        reporter.show_plan(report)
        if dry_run:
            return DryRun(list(stages), _scripts(wanted))
        if wanted:
            shown = len(report.warnings)
            started = bool(submission.queue(loaded, report, wanted, restart))
            for warning in report.warnings[shown:]:
                reporter.warn(warning)
        else:
            started = _run_here(loaded, report, restart, reporter, standby)
        if not started:
            reporter.say(already_done(run))
    except claim.AlreadyUnderWay:
        reporter.say("This run is already under way, so nothing was changed.")
    return Submitted(run, status(run), on_slurm)


def already_done(run: RunFolder) -> str:
    made = delivery.read(run)
    if not (made and made.early_end):
        return "This run is already done."
    return (
        f"This run is already done: {made.early_end}. To train it further, give `submit --extend` "
        "with a greater length."
    )


def _run_here(
    loaded: Loaded, report: "CheckReport", restart: bool, reporter: Reporter, standby: Standby
) -> bool:
    run, ranks = RunFolder(loaded.config.output), topology.planned(loaded.config)
    standby.await_imports(loaded.config.engine.connect_timeout)
    with submission.taken_on(loaded, report, restart, None, []) as left:
        if left:
            with progress.watching(run, reporter):
                execute.foreground(run, lambda: train(run, ranks, None, standby.start), None)
    return bool(left)


def _scripts(wanted: list[submission.StageJob]) -> dict[str, str]:
    scripts: dict[str, str] = {}
    for job in wanted:
        after = ":".join(f"{name.upper()}_JOB_ID" for name in scripts) or None
        scripts["train" if job.inline else job.stages[0]] = script(
            replace(job.request, after=after)
        )
    return scripts
