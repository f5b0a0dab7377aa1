"""Starting the stages of a checked run: as queued jobs, or in this process."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from launcher.cluster import admission, jobs, slurm
from launcher.cluster.scripts import JobRequest
from launcher.config.loading import Loaded
from launcher.config.schema import Config
from launcher.config.series import RetrainConfig
from launcher.config.slurm import SlurmConfig
from launcher.errors import InputError
from launcher.runs import locks
from launcher.runs.folder import RunFolder
from launcher.runs.records import Stage, Submission
from launcher.series.folder import Series
from launcher.series.settings import for_series, require_enough_rows
from launcher.stages import execute, requests
from launcher.stages.claim import (
    AlreadyUnderWay,
    claimed,
    earlier_plan,
    refuse_conflicts,
    submission_of,
)
from launcher.stages.settings import note_kept

if TYPE_CHECKING:
    from launcher.checks.report import CheckReport

Requests = dict[Stage, JobRequest]


def job_requests(config: Config, report: "CheckReport", stages: list[Stage]) -> Requests:
    """What to queue for these stages. Warnings are added to the report."""
    wanted = {}
    for stage in stages:
        wanted[stage], warnings = admission.fitted(requests.request(stage, config, report))
        warnings += admission.gpu_build_warnings(wanted[stage].resources)
        report.warnings.extend(text for text in warnings if text not in report.warnings)
    return wanted


def rehearsed(loaded: Loaded, restart: bool) -> "CheckReport":
    """All that `submit` finds out before it starts anything, or `retrain` for a series."""
    from launcher.checks.plan import check

    config, run = loaded.config, RunFolder(loaded.config.output)
    if Series(run.path).exists():
        report = check(for_series(loaded).config, place=loaded.place, older=loaded.kept is not None)
        require_enough_rows(loaded, report.data)
        note_kept(loaded, report)
        return report
    refuse_conflicts(run, loaded, None, restart)
    earlier = earlier_plan(run, restart)
    report = check(config, place=loaded.place, earlier=earlier, older=loaded.kept is not None)
    refuse_conflicts(run, loaded, report.plan, restart)
    note_kept(loaded, report)
    if config.retrain != RetrainConfig():
        try:
            require_enough_rows(loaded, report.data)
        except InputError as error:
            report.warnings.append(f"{error} Until then, `retrain` refuses this config.")
    if config.slurm:
        job_requests(config, report, requests.stages(config, report.plan))
    return report


def chained_merge(config: Config, report: "CheckReport", job_id: str) -> Requests:
    """A merge job to follow the user's own job, charged like that unless the config says how."""
    if not config.merges:
        return {}
    if not config.slurm and (job := slurm.job(job_id)):
        fields = {"partition": "Partition", "account": "Account", "qos": "QOS"}
        site = {key: job.fields[name] for key, name in fields.items()}
        known = {key: value for key, value in site.items() if value != "(null)"}
        config = config.model_copy(
            update={"slurm": SlurmConfig.model_validate({**known, "time": "2h"})}
        )
    return job_requests(config, report, ["merge"])


def queue(loaded: Loaded, report: "CheckReport", wanted: Requests, restart: bool) -> list[Stage]:
    """Queue a job for each stage that is left, each after the one before. Returns the stages."""
    run = RunFolder(loaded.config.output)
    for request in wanted.values():
        admission.require_gpu_build(request.resources)
    with claimed(loaded, report, list(wanted), restart) as left:
        if left:
            _queue_and_record(run, submission_of(list(wanted), left), {s: wanted[s] for s in left})
    return left


@contextlib.contextmanager
def taken_on(
    loaded: Loaded, report: "CheckReport", restart: bool, job_id: str | None, chained: Requests
) -> Iterator[list[Stage]]:
    """Hold the run for this process, which is to carry out all stages but the chained ones."""
    run = RunFolder(loaded.config.output)
    stages = requests.stages(loaded.config, report.plan)
    with contextlib.ExitStack() as held:
        with claimed(loaded, report, stages, restart) as left:
            if left:
                if locks.is_worked_on(run):
                    raise AlreadyUnderWay
                held.enter_context(locks.working(run))
                submission = submission_of(stages, left)
                submission.borrowed = job_id
                if job_id:
                    submission.jobs = {stage: job_id for stage in left if stage not in chained}
                _queue_and_record(run, submission, {s: chained[s] for s in left if s in chained})
        yield left


def _queue_and_record(run: RunFolder, submission: Submission, wanted: Requests) -> None:
    queued: list[str] = []
    after = submission.borrowed if submission.jobs else None
    try:
        for stage, request in wanted.items():
            after = jobs.queue(replace(request, after=after), execute.job, str(run.path), stage)
            submission.jobs[stage] = after
            queued.append(after)
        run.write("submission", submission)
    except BaseException:
        slurm.cancel(queued)
        raise
