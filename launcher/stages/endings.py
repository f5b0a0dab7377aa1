"""Why a job ended that could not say so itself. The controller forgets that within minutes."""

import os
import re
from contextlib import suppress

from pydantic import BaseModel

from launcher.cluster import slurm
from launcher.runs import faults, logs
from launcher.runs.records import Fault, Stage
from launcher.stages import table
from launcher.stages.stored_jobs import StoredJobs, user_name

_CAUSES = {
    "TIME LIMIT": "TIMEOUT",
    "NODE FAILURE": "NODE_FAIL",
    "PREEMPTION": "PREEMPTED",
    "JOB REQUEUE": None,
}
_NODE = "Submit again. If it is always one node, avoid it with sbatch: {{exclude: NODE}} under {}."
_ADVICE = {
    "NODE_FAIL": _NODE,
    "BOOT_FAIL": _NODE,
    "PREEMPTED": "Submit again, or choose a partition or QoS that is not preempted under {}.",
    "DEADLINE": "Move or remove the deadline under {}. Then submit again.",
}
_LAST_LINES = 12


class Ending(BaseModel):
    """Of a job that the controller has forgotten."""

    job: str
    noted: float
    """The time of its submission's origin, since an id may come again."""
    state: str | None = None
    cancelled_by: int | None = None


def remembered(jobs: StoredJobs, job_id: str) -> Ending | None:
    with suppress(PermissionError):
        ending = jobs.run.read("ending", Ending)
        if ending and (ending.job, ending.noted) == (job_id, jobs.origin.time):
            return ending
    return None


def of(jobs: StoredJobs, job_id: str, job: slurm.ListedJob | None) -> Ending:
    """From the controller if it still has the job, else from sacct, else from the log."""
    if job:
        ending = Ending(job=job_id, noted=jobs.origin.time, state=job.state)
    else:
        ending = remembered(jobs, job_id) or _accounted(jobs, job_id)
    # A job whose step was killed for its memory has merely failed.
    if ending.state in (None, "FAILED"):
        ending.state = in_log(jobs, job_id) or ending.state
    return ending


def in_log(jobs: StoredJobs, job_id: str) -> str | None:
    """The state that slurmstepd's last words in the job's log stand for."""
    run = jobs.run
    stages = (stage for stage, job in jobs.submission.jobs.items() if job == job_id)
    for stage in stages:
        lines = logs.last_lines(run.stage_log(stage), run.record(stage).log_offset)
        for line in reversed(lines[-_LAST_LINES:]):
            if re.search(rf"oom.kill event.* in (StepId=|step ){job_id}\.", line):
                return "OUT_OF_MEMORY"
            if said := re.search(rf"\*\*\* (JOB|STEP) {job_id}\b.* CANCELLED AT (.*)", line):
                if cause := next((cause for cause in _CAUSES if cause in said[2]), None):
                    return _CAUSES[cause]
                if said[1] == "JOB":
                    return "CANCELLED"
    return None


def cancellation(ending: Ending | None) -> Fault:
    uid = ending.cancelled_by if ending else None
    message = "cancelled" if uid is None else f"cancelled by {user_name(uid)}"
    return Fault(kind="stop", message=message, advice=faults.AGAIN)


def fault(stage: Stage, state: str | None, last_words: list[str]) -> Fault:
    """Last words are from before the launcher began. A cause that Slurm names beats them."""
    section = table.spec(stage).resources_key
    by_slurm = state in (*_ADVICE, "TIMEOUT", "OUT_OF_MEMORY")
    found = faults.of_silent_job(stage, section, state, [] if by_slurm else last_words)
    if state in _ADVICE:
        found.advice = _ADVICE[state].format(section)
    return found


def _accounted(jobs: StoredJobs, job_id: str) -> Ending:
    origin = jobs.origin
    ending = Ending(job=job_id, noted=origin.time)
    try:
        account = jobs.survey.account(jobs.submission, job_id)
    except slurm.SlurmError:  # It may answer next time.
        return ending
    # The database outlives a rebuilt cluster, so the id may be another job's here too.
    marks = origin.jobs.get(job_id)
    queued_as = (f"{origin.folder.name}-{stage}" for stage in jobs.submission.stages)
    names = [marks.name] if marks else list(queued_as)
    if account and account.uid == origin.uid and account.name in names:
        ending.state, ending.cancelled_by = account.state, account.cancelled_by
    with suppress(OSError):  # The folder may be read-only.
        if (
            jobs.run.state.stat().st_uid == os.getuid()
        ):  # Others' files would be in its owner's way.
            jobs.run.write("ending", ending)
    return ending
