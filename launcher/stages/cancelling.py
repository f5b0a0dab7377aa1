"""Ending a run for good, until it is submitted again."""

import contextlib
import time

from launcher import atomic
from launcher.cluster import slurm
from launcher.runs import locks
from launcher.runs.folder import RunFolder
from launcher.runs.records import Stage
from launcher.stages.status import Status, status


def cancel(run: RunFolder, patience: float = 120) -> Status:
    with locks.submitting(run):
        if (now := status(run, strict=True)).active:
            # The marker reaches a supervisor on any host, and keeps it from requeueing.
            atomic.write_text(run.cancel_marker, "")
            submission = run.submission()
            jobs = set(submission.jobs.values())
            # The user's own job may have more to do, unless it only waits to resume this run.
            own = submission.borrowed and slurm.job(submission.borrowed)
            if not own or own.state == "RUNNING":
                jobs.discard(submission.borrowed or "")
            # A supervisor takes the time that saving needs, which scancel would not leave it.
            if now.stage == "train" and now.state == "running":
                jobs.discard(submission.jobs.get("train", ""))
            slurm.cancel(jobs)
    deadline = time.monotonic() + patience
    while (now := status(run)).active and time.monotonic() < deadline:
        time.sleep(1)
    if now.active and run.cancel_marker.exists():
        submission = run.submission()
        slurm.cancel(set(submission.jobs.values()) - {submission.borrowed or ""})
    settle(run)
    return now


def settle(run: RunFolder) -> None:
    """Write down how a run ended, if its job could not, so that Slurm need not be asked again."""
    with locks.submitting(run):
        now = status(run)
        if now.active:
            return
        withdraw_waiting_jobs(run)
        ended = next(stage for stage in now.stages if stage.name == now.stage)
        record = run.record(ended.name)
        if record.state in ("pending", "running"):
            record.state, record.fault = ended.state, ended.fault
            run.write(ended.name, record)


def withdraw_waiting_jobs(run: RunFolder, after: Stage | None = None) -> None:
    """Take from the queue the jobs of a run that has ended. Not every site does that itself."""
    submission = run.submission()
    stages = submission.stages[submission.stages.index(after) + 1 if after else 0 :]
    waiting = {submission.jobs.get(s, "") for s in stages if run.record(s).state == "pending"}
    with contextlib.suppress(slurm.SlurmError):  # they would do nothing if they ran
        slurm.cancel(waiting - {"", submission.borrowed})
