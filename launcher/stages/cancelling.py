"""Ending a run for good, until it is submitted again."""

import contextlib
import time

from launcher import atomic
from launcher.cluster import slurm
from launcher.runs import locks
from launcher.runs.folder import RunFolder
from launcher.runs.records import Stage
from launcher.runs.sweep import SweepFolder
from launcher.stages import endings
from launcher.stages.status import Status, status
from launcher.stages.stored_jobs import CannotTell, JobSurvey, StoredJobs
from launcher.stages.waiting import Watch


def cancel(run: RunFolder, patience: float = 120, force: bool = False) -> Status:
    """With `force`, a run also ends where it cannot be told whether its job is alive."""
    with locks.submitting(run):
        survey, unconfirmed = JobSurvey([run]), False
        try:
            now = status(run, strict=True, survey=survey)
        except CannotTell:
            if not force:
                raise
            now, unconfirmed = status(run, survey=survey), True
        if now.active:
            # The marker reaches a supervisor on any host, and keeps it from requeueing.
            atomic.write_text(run.cancel_marker, "")
            _cancel_at_once(StoredJobs.of(run, survey), now)
        elif now.state == "stopped" and SweepFolder.of(run):  # It may only wait for its next turn.
            atomic.write_text(run.cancel_marker, "")
    if now.state == "pending" and run.submission().shared:  # Its job stays, for the sweep.
        give_up(run, now.stage)
    if now.active:
        now = _await_end(run, time.monotonic() + patience, unconfirmed)
    if now.active and run.is_cancelled():
        jobs = StoredJobs.of(run)
        jobs.cancel(set(jobs.submission.jobs.values()) - {jobs.submission.borrowed or ""})
        if unconfirmed and not jobs.shows_life():
            give_up(run, now.stage)
            now = status(run)
    settle(run)
    return now


def _cancel_at_once(jobs: StoredJobs, now: Status) -> None:
    submission = jobs.submission
    ids = set(submission.jobs.values())
    # The user's own job may have more to do, unless it only waits to resume this run.
    if (borrowed := submission.borrowed) in ids:
        ids.remove(borrowed)
        with contextlib.suppress(CannotTell):
            if (own := jobs.find(borrowed)) and own.state not in ("RUNNING", "COMPLETING"):
                ids.add(borrowed)
    # A supervisor takes the time that saving needs, which scancel would not leave it.
    if now.stage == "train" and now.state == "running":
        ids.discard(submission.jobs.get("train", ""))
    jobs.cancel(ids)


def _await_end(run: RunFolder, deadline: float, unconfirmed: bool) -> Status:
    watch = Watch(run)
    while (now := watch.look()).active and time.monotonic() < deadline:
        if unconfirmed and not StoredJobs.of(run).shows_life():
            break
        watch.sleep(deadline)
    return now


def give_up(run: RunFolder, stage: Stage) -> None:
    """Should the job start after all, it finds the marker, or that another has taken its place."""
    with locks.submitting(run):
        record = run.record(stage)
        if run.is_cancelled() and record.state in ("pending", "running"):
            record.state, record.fault = "stopped", endings.cancellation(None)
            run.write(stage, record)


def settle(run: RunFolder) -> None:
    """Write down how a run ended, if its job could not, so that Slurm need not be asked again."""
    with locks.submitting(run):
        now = status(run, survey=(survey := JobSurvey([run])))
        if now.active:
            return
        withdraw_waiting_jobs(run, survey=survey)
        ended = next(stage for stage in now.stages if stage.name == now.stage)
        record = run.record(ended.name)
        if record.state in ("pending", "running"):
            record.state, record.fault = ended.state, ended.fault
            run.write(ended.name, record)


def withdraw_waiting_jobs(
    run: RunFolder, after: Stage | None = None, survey: JobSurvey | None = None
) -> None:
    """Take from the queue the jobs of a run that has ended. Not every site does that itself."""
    jobs = StoredJobs.of(run, survey)
    submission = jobs.submission
    stages = submission.stages[submission.stages.index(after) + 1 if after else 0 :]
    waiting = [stage for stage in stages if run.record(stage).state == "pending"]
    # Several stages may share a job, which is then not waiting.
    begun = {job for stage, job in submission.jobs.items() if stage not in waiting}
    own = {job for job in submission.jobs.values() if jobs.is_this_job(job)}
    with contextlib.suppress(slurm.SlurmError):  # they would do nothing if they ran
        jobs.cancel(set(submission.jobs.values()) - begun - own - {submission.borrowed or ""})
