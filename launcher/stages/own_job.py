"""Putting the job of this process back into the queue, and finding its run again after that."""

import contextlib
import hashlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from launcher import atomic
from launcher.cluster import slurm
from launcher.cluster.watch import TimeLimit
from launcher.runs.folder import RunFolder
from launcher.stages.signals import Received
from launcher.stages.stored_jobs import StoredJobs
from launcher.threads import alongside

_parent_requeues = False


def ask(job_id: str) -> slurm.SlurmJob | None:
    return slurm.patiently(lambda: slurm.own_job(job_id))


def requeue(job_id: str) -> str | None:
    """Slurm's refusal, if any."""
    if _parent_requeues:
        job = ask(job_id)
        return "the job may not be requeued" if job and job.fields["Requeue"] == "0" else None
    try:
        slurm.patiently(lambda: slurm.requeue(job_id))
    except slurm.SlurmError as error:
        return str(error)
    print(f"job {job_id} is requeued", flush=True)
    return None


def leave_requeue_to_parent() -> None:
    """For one of several supervisors in a job. A requeue would kill the others as they save."""
    global _parent_requeues
    _parent_requeues = True


def stay_out_of_the_queue(job_id: str) -> None:
    """For a job that is done. Slurm 24 and 25 would requeue it, if it was ever preempted."""
    if was_restarted():
        with contextlib.suppress(slurm.SlurmError):
            slurm.command("scontrol", "update", f"JobId={job_id}", "Requeue=0")


def is_preempted(job: slurm.SlurmJob) -> bool:
    """Whether it is in its grace time, or was ended by preemption and not by a later scancel."""
    if not job.preempted or job.state == "RUNNING":
        return job.preempted
    times = job.fields["PreemptTime"], job.fields["EndTime"]
    try:
        preempted, ended = map(datetime.fromisoformat, times)
    except ValueError:  # The user has set SLURM_TIME_FORMAT.
        return times[0] == times[1]
    return abs((ended - preempted).total_seconds()) <= 1


def requeue_if_preempted(run: RunFolder, job_id: str) -> None:
    """For a job that Slurm is ending. Under PreemptMode=CANCEL nothing else would bring it back."""
    job = ask(job_id)
    if job and job.state != "RUNNING" and is_preempted(job) and not run.is_cancelled():
        requeue(job_id)


@contextlib.contextmanager
def requeued_at_once(run: RunFolder, job_id: str, received: Received) -> Iterator[None]:
    """Without a grace time, this process may be killed before the ranks have saved."""

    def watch(over: threading.Event) -> None:
        while not over.wait(0.2) and signal.SIGTERM not in received.signals:
            pass
        if signal.SIGTERM in received.signals:
            with contextlib.suppress(slurm.SlurmError):
                requeue_if_preempted(run, job_id)

    with alongside(watch):
        yield


def was_restarted() -> bool:
    return int(os.environ.get("SLURM_RESTART_COUNT", 0)) > 0


def is_requeued(run: RunFolder) -> bool:
    """Whether this job has come back to a run that it took before."""
    if not (was_restarted() and run.exists()):
        return False
    jobs = StoredJobs.of(run)
    return jobs.is_this_job(jobs.submission.borrowed)


def earlier_run() -> RunFolder | None:
    """The run that this command had before the requeue. The user's file may name another by now."""
    with contextlib.suppress(OSError):
        run = RunFolder(Path(_note().read_text(encoding="utf-8")))
        return run if is_requeued(run) else None
    return None


def remember(run: RunFolder) -> None:
    if "SLURM_JOB_ID" in os.environ:
        with contextlib.suppress(OSError):  # the user's file then has to do
            atomic.write_text(_note(), str(run.path))


def forget() -> None:
    with contextlib.suppress(OSError):
        _note().unlink()


@contextlib.contextmanager
def requeued_at_the_limit(job_id: str) -> Iterator[None]:
    """For a stage that has nothing to save, and simply starts again in the next job."""
    limit, over = TimeLimit(job_id, None), threading.Event()

    def watch() -> None:
        while not over.wait(1):
            if limit.seconds_left() < 10:
                with contextlib.suppress(slurm.SlurmError):
                    # Only if it had less than a whole job's time, or this might never end.
                    if first_left < limit.whole * 0.75:
                        slurm.requeue(job_id)
                return

    first_left = limit.seconds_left()
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        over.set()


def _note() -> Path:
    job = [os.environ.get(name) for name in ("SLURM_CLUSTER_NAME", "SLURM_JOB_ID")]
    name = hashlib.sha256(repr([job, Path.cwd(), sys.argv[1:]]).encode()).hexdigest()[:16]
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "launcher", name)
