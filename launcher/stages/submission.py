"""Starting the stages of a checked run: as queued jobs, or in this process."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from launcher.cluster import admission, environment, jobs, slurm
from launcher.cluster.scripts import JobRequest
from launcher.config import side_jobs
from launcher.config.fields import format_size
from launcher.config.loading import Loaded
from launcher.config.schema import Config
from launcher.config.series import RetrainConfig
from launcher.config.slurm import SlurmConfig
from launcher.errors import InputError, RunError
from launcher.runs import locks, warnings
from launcher.runs.folder import RunFolder
from launcher.runs.records import Stage, Submission
from launcher.series.folder import Series
from launcher.series.settings import for_series, require_enough_rows
from launcher.stages import execute, requests, stored_jobs, table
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


@dataclass(frozen=True)
class StageJob:
    request: JobRequest
    stages: list[Stage]
    inline: bool = False


def job_requests(config: Config, report: "CheckReport", stages: list[Stage]) -> list[StageJob]:
    """What to queue for these stages. Warnings are added to the report."""
    if side_jobs.is_inline(config):
        return [_inline(config, report, stages)]
    return [
        StageJob(_fitted(requests.request(stage, config, report), stage, report), [stage])
        for stage in stages
    ]


def _inline(config: Config, report: "CheckReport", stages: list[Stage]) -> StageJob:
    for stage in (stage for stage in stages if not table.spec(stage).has_ranks):
        needed = requests.request(stage, config, report).memory or 0
        if config.slurm and 0 < (asked := config.slurm.memory or 0) < needed:
            _warn(
                report,
                f"slurm.memory: {format_size(asked)} may be too little for the {stage} stage, "
                f"which runs in the train job and needs about {format_size(needed)}.",
            )
    return StageJob(_fitted(requests.inline(stages, config, report), "train", report), stages, True)


def _fitted(request: JobRequest, name: str, report: "CheckReport") -> JobRequest:
    request, said = admission.fitted(request, name)
    _warn(report, *said, *admission.gpu_build_warnings(request.resources))
    return request


def _warn(report: "CheckReport", *texts: str) -> None:
    report.warnings.extend(text for text in texts if text not in report.warnings)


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


def chained_merge(config: Config, report: "CheckReport", job_id: str) -> list[StageJob]:
    """A merge job to follow the user's own job. If the cluster takes none, that job merges."""
    if not config.merges or side_jobs.is_inline(config):
        return []
    refusals = []
    for site in _like_own_job(config, job_id):
        try:
            return job_requests(config.model_copy(update={"slurm": site}), report, ["merge"])
        except InputError as error:
            refusals.append(error)
    _warn(report, _merging_in_place(refusals[0]))
    return []


def _like_own_job(config: Config, job_id: str) -> Iterator[SlurmConfig]:
    """A site's filter may have put the job where it lets no one ask to go, so each asks less."""
    if config.slurm or not (job := slurm.own_job(job_id)):
        site = config.slurm or SlurmConfig()
        yield site.model_copy(update={"cluster": slurm.own_cluster()})
        return
    fields = {
        "account": "Account",
        "constraint": "Features",
        "qos": "QOS",
        "partition": "Partition",
    }
    shown = {key: job.fields.get(name, "(null)") for key, name in fields.items()}
    known = {key: value for key, value in shown.items() if value != "(null)"}
    rest = {"time": "2h", "cluster": slurm.own_cluster(), "gpus_per_node": job.gpus_per_node}
    for left_out in ((), ("partition",), ("partition", "qos")):
        if not left_out or left_out[-1] in known:
            kept = {key: value for key, value in known.items() if key not in left_out}
            yield SlurmConfig.model_validate(kept | rest)


def _merging_in_place(refusal: Exception) -> str:
    return f"--chain: no merge job could be queued, so this job merges after training. ({refusal})"


def queue(
    loaded: Loaded, report: "CheckReport", wanted: list[StageJob], restart: bool
) -> list[Stage]:
    """Queue the jobs of the stages that are left, each after those before. Returns the stages."""
    run, config = RunFolder(loaded.config.output), loaded.config
    for job in wanted:
        admission.require_gpu_build(job.request.resources)
    stages = [stage for job in wanted for stage in job.stages]
    with claimed(loaded, report, stages, restart) as left:
        if not left:
            return left
        try:
            _queue_and_record(run, submission_of(stages, left), _for(left, wanted))
        except RunError as error:
            if not admission.is_one_job_too_many(error):
                raise
            # `sbatch --test-only` cannot tell that the second job would be one too many.
            known = len(report.warnings)
            _warn(report, _TOO_MANY_JOBS)
            one = _for(left, [_instead(config, report, left, error)])
            warnings.store(run, *report.warnings[known:])
            _queue_and_record(run, submission_of(stages, left), one)
    return left


_TOO_MANY_JOBS = (
    "slurm.side_jobs: the cluster does not let you queue a job for each stage, so all stages run "
    "in the train job. Set slurm.side_jobs=inline to ask for that."
)


def _instead(
    config: Config, report: "CheckReport", left: list[Stage], refusal: RunError
) -> StageJob:
    gpus = config.slurm.gpus_per_node if config.slurm else 0
    others = (table.spec(stage) for stage in left if not table.spec(stage).has_ranks)
    if len(left) == 1 or (not gpus and any(one.resources(config).needs_gpus for one in others)):
        raise RunError(f"{refusal} Nothing is queued. Wait for one of your jobs to end.") from None
    job = _inline(config, report, left)
    admission.require_gpu_build(job.request.resources)
    return job


def _for(left: list[Stage], wanted: list[StageJob]) -> list[StageJob]:
    """A job of which training is done needs only one node."""
    found = []
    for job in wanted:
        if stages := [stage for stage in job.stages if stage in left]:
            trains = any(table.spec(stage).has_ranks for stage in stages)
            request = job.request if trains else replace(job.request, nodes=1)
            found.append(replace(job, request=request, stages=stages))
    return found


@contextlib.contextmanager
def taken_on(
    loaded: Loaded,
    report: "CheckReport",
    restart: bool,
    job_id: str | None,
    chained: list[StageJob],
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
                submission.jobs = dict.fromkeys(left, job_id) if job_id else {}
                try:
                    _queue_and_record(run, submission, _for(left, chained))
                except RunError as error:
                    if not chained:
                        raise
                    warnings.store(run, _merging_in_place(error))
                    _queue_and_record(run, submission, [])
        yield left


def _queue_and_record(run: RunFolder, submission: Submission, wanted: list[StageJob]) -> None:
    """It queues all of them or none."""
    ids = {s: job for s, job in submission.jobs.items() if all(s not in w.stages for w in wanted)}
    cluster = next((environment.cluster_for(job.request.resources) for job in wanted), None)
    queued: list[str] = []
    try:
        for job in wanted:
            # After all of them, or cancelling a job that waits would start the next.
            first, after = job.stages[0], ":".join(dict.fromkeys(ids.values())) or None
            request = replace(job.request, after=after, log=run.stage_log(first))
            queued.append(jobs.queue(request, execute.job, str(run.path), first, job.inline))
            ids |= dict.fromkeys(job.stages, queued[-1])
        submission = submission.model_copy(update={"jobs": ids})
        stored_jobs.note_origin(run, submission, cluster)
        run.write("submission", submission)
    except BaseException:
        slurm.cancel(queued, cluster)
        raise
