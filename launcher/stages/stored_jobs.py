"""Every question about a job id that a run has stored, and every action on one.

An id alone proves nothing. Ids begin anew when a cluster is rebuilt, another cluster on the same
disk has the same ones, and a copy of a run has those of the original. So a job is the run's only
if its cluster, user, name and run folder agree with what was noted when it was queued.
"""

import os
import pwd
import shlex
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from launcher.cluster import slurm
from launcher.config.fields import format_duration
from launcher.errors import InputError, RunError
from launcher.migrations import runs as released
from launcher.runs.attempts import Mailbox
from launcher.runs.folder import RunFolder
from launcher.runs.records import JobMarks, JobOrigin, Submission

_SILENT_AFTER = 180
"""Seconds. Ranks write a heartbeat at least once a minute, and NFS may show it a minute late."""
_CLOCKS_DIFFER = 60


class CannotTell(RunError):
    """Whether the job is alive is not known, so nothing may be cancelled or started."""


def note_origin(run: RunFolder, submission: Submission, cluster: str | None = None) -> None:
    """Add what tells its jobs from others, before it is written. `cluster` is sbatch's -M."""
    if not (ids := set(submission.jobs.values())):
        return
    if submission.borrowed:
        cluster = os.environ.get("SLURM_CLUSTER_NAME", cluster)
    origin = JobOrigin(
        folder=run.path, inode=run.path.stat().st_ino, uid=os.getuid(), cluster=cluster
    )
    # The names are Slurm's, which a site's filter may have changed. Without them, a job is still
    # known by what it shows.
    with suppress(slurm.SlurmError):
        for job in slurm.patiently(lambda: slurm.listed(ids, cluster), 30).values():
            origin.cluster, origin.uid = job.cluster, job.uid
            origin.jobs[job.id] = JobMarks.model_validate(job, from_attributes=True)
        origin.controller = slurm.settings(origin.cluster).controller
    submission.origin = origin


def began_marker(sweep: Path, job_id: str) -> Path:
    """A trial's own record does not show that its job has begun, if others go first in it."""
    return RunFolder(sweep).state / f"began-{job_id}"


class JobSurvey:
    """What Slurm says of the jobs of many runs at one moment, from one squeue for each cluster."""

    def __init__(self, runs: Iterable[RunFolder] = ()) -> None:
        self._wanted: dict[str | None, dict[str, set[int | None]]] = {}
        self._answers: dict[str | None, dict[str, slurm.ListedJob] | slurm.SlurmError] = {}
        self._accounts: dict[str | None, dict[str, slurm.Account | None]] = {}
        for run in runs:
            with suppress(InputError, OSError):  # Its own status says what is wrong.
                submission = run.submission()
                for stage, job_id in submission.jobs.items():
                    if run.record(stage).state in ("pending", "running"):
                        self.include(submission, job_id)

    def include(self, submission: Submission, *job_ids: str) -> None:
        origin = submission.origin
        cluster = origin.cluster if origin else None
        for job_id in job_ids:
            owners = self._wanted.setdefault(cluster, {}).setdefault(job_id, set())
            if (owner := origin.uid if origin else None) not in owners:
                owners.add(owner)
                self._answers.pop(cluster, None)

    def job(self, submission: Submission, job_id: str) -> slurm.ListedJob | None:
        """Whichever job has that id on the submission's cluster."""
        self.include(submission, job_id)
        cluster = submission.origin.cluster if submission.origin else None
        if cluster not in self._answers:
            wanted = self._wanted[cluster]
            mine = all(owners == {os.getuid()} for owners in wanted.values())
            try:
                self._answers[cluster] = slurm.listed(wanted, cluster, mine)
            except slurm.SlurmError as error:
                self._answers[cluster] = error
        if isinstance(answer := self._answers[cluster], slurm.SlurmError):
            raise answer
        return answer.get(job_id)

    def account(self, submission: Submission, job_id: str) -> slurm.Account | None:
        """Of a job that the controller has forgotten. One sacct answers for all of those."""
        cluster = submission.origin.cluster if submission.origin else None
        known = self._accounts.setdefault(cluster, {})
        if job_id not in known:
            listed, ids = self._answers.get(cluster), {job_id}
            if isinstance(listed, dict):
                ids |= self._wanted[cluster].keys() - listed.keys() - known.keys()
            known |= dict.fromkeys(ids) | slurm.accounted(ids, cluster)
        return known[job_id]


@dataclass
class StoredJobs:
    """The jobs of a run's submission. Slurm is asked once, so make a new one to ask again."""

    run: RunFolder
    submission: Submission
    survey: JobSurvey

    @classmethod
    def of(cls, run: RunFolder, survey: JobSurvey | None = None) -> "StoredJobs":
        return cls(run, run.submission(), survey or JobSurvey())

    @cached_property
    def origin(self) -> JobOrigin:
        if self.submission.origin:
            return self.submission.origin
        output = self.run.path
        with suppress(InputError, KeyError, TypeError):
            output = Path(self.run.settings().root["output"])
        return JobOrigin.model_validate(released.origin(output, self.run.state))

    @cached_property
    def in_place(self) -> bool:
        """Whether this is the very folder that the jobs were queued for, if under another name."""
        with suppress(OSError):
            if self.run.path.samefile(self.origin.folder):
                return True
        return self.run.path.stat().st_ino == self.origin.inode

    @property
    def original(self) -> Path | None:
        """The run that this folder is a copy of. The jobs are that one's."""
        folder = self.origin.folder
        with suppress(OSError):
            if not self.in_place and RunFolder(folder).state.is_dir():
                return folder
        return None

    def find(self, job_id: str) -> slurm.ListedJob | None:
        """The job, alive or ended, or None if this run no longer has it. Raises CannotTell."""
        if self.original:
            return None
        try:
            job = self.survey.job(self.submission, job_id)
            if not (job and self._is_ours(job)):
                self._require_gone(job_id, hidden=job is None)
                return None
        except slurm.OtherCluster as error:
            raise self._cannot_tell(job_id, str(error), "Give the command there") from None
        except slurm.SlurmError as error:
            advice = "Try again, on a login node of its cluster"
            raise self._cannot_tell(job_id, f"Slurm does not answer ({error})", advice) from None
        if job.alive:
            self._require_agreement(job)
        return job

    def cancel(self, job_ids: Iterable[str]) -> None:
        """Cancel those that are alive and provably this run's, and leave the rest alone."""
        if self.submission.shared:
            return
        ids, found = sorted(job_ids), []
        self.survey.include(self.submission, *ids)
        for job_id in ids:
            with suppress(CannotTell):
                if (job := self.find(job_id)) and job.alive:
                    found.append(job.handle)
        slurm.cancel(found, self.origin.cluster)

    def is_this_job(self, job_id: str | None) -> bool:
        """Whether this process is inside that job of the run. Slurm is not asked."""
        if job_id is None or not slurm.is_own(job_id) or not self.in_place:
            return False
        noted = {"SLURM_CLUSTER_NAME": self.origin.cluster}
        if marks := self.origin.jobs.get(job_id):
            noted["SLURM_JOB_UID"] = str(marks.uid)
            # A job that we queued was told its folder. The user's own has only its name.
            noted["SLURM_JOB_NAME"] = marks.name if job_id == self.submission.borrowed else None
        return all(os.environ.get(name, value) == value for name, value in noted.items() if value)

    def sweep_log(self, job_id: str) -> Path | None:
        """The log of a sweep's job that has not come as far as the launcher."""
        if not (sweep := self.origin.sweep) or began_marker(sweep, job_id).exists():
            return None
        return RunFolder(sweep).logs / f"job-{job_id}.log"

    def silence(self) -> float | None:
        """Seconds since the last heartbeat of an attempt that has not ended, if there is one."""
        record = self.run.record("train")
        if record.state != "running" or not record.attempts or record.attempts[-1].ended:
            return None
        with suppress(OSError):  # Each heartbeat is renamed into this folder.
            changed = Mailbox.of(self.run, record.attempts[-1].number).path.stat().st_mtime
            return max(time.time() - changed, 0)
        return None

    def shows_life(self) -> bool:
        silence = self.silence()
        return silence is not None and silence < _SILENT_AFTER

    def _is_ours(self, job: slurm.ListedJob) -> bool:
        marks = self.origin.jobs.get(job.id)
        if marks and (job.uid != marks.uid or job.submitted == marks.submitted):
            return job.uid == marks.uid
        # A requeue gives a job a new time of submission.
        if job.id != self.submission.borrowed:
            return self._logs_here(job)
        if marks:
            began_alike = (job.name, job.directory) == (marks.name, marks.directory)
            return began_alike and job.restarts > marks.restarts
        return job.uid == self.origin.uid and (self._is_older(job) or job.restarts > 0)

    def _require_agreement(self, job: slurm.ListedJob) -> None:
        marks, borrowed = self.origin.jobs.get(job.id), job.id == self.submission.borrowed
        if not self.in_place:
            why = f"it was queued for {self.origin.folder}, which may be this folder or another"
        elif marks and job.name != marks.name:
            why = f"it was queued as {marks.name}, and is now called {job.name}"
        elif not borrowed and not self._logs_here(job):
            why = f"it writes its log to {job.log}"
        elif borrowed and not marks and not self._is_older(job):
            why = "a requeued job has that id, and does not show which run it is for"
        else:
            return
        raise self._cannot_tell(
            job.id, why, f"If it is this run's, end it with `scancel {job.handle}`"
        )

    def _require_gone(self, job_id: str, hidden: bool) -> None:
        cluster = slurm.settings(self.origin.cluster)
        if hidden and cluster.private and os.getuid() not in (0, self.origin.uid):
            owner = user_name(self.origin.uid)
            why = f"it belongs to {owner}, and this cluster hides other users' jobs"
            raise self._cannot_tell(job_id, why, f"Ask {owner}")
        # Clusters that were set up from one template have the same name.
        if cluster.controller != self.origin.controller and self.in_place and self.shows_life():
            why = f"the cluster {cluster.name} does not have it, but its ranks were just at work"
            raise self._cannot_tell(job_id, why, "Give the command on the cluster that runs it")

    def _logs_here(self, job: slurm.ListedJob) -> bool:
        folder, sweep = Path(job.log).parent, self.origin.sweep
        with suppress(OSError):
            if folder.samefile(RunFolder(sweep).logs if sweep else self.run.logs):
                return True
        return folder == RunFolder(sweep or self.origin.folder).logs

    def _is_older(self, job: slurm.ListedJob) -> bool:
        return job.submitted <= self.origin.time + _CLOCKS_DIFFER

    def _cannot_tell(self, job_id: str, why: str, advice: str) -> CannotTell:
        silence = self.silence()
        sign = "" if silence is None else f" Its last heartbeat is {format_duration(silence)} old."
        return CannotTell(
            f"Cannot tell whether job {job_id} is alive: {why}.{sign} {advice}. If the job is gone "
            f"or out of reach, `launcher cancel --force {shlex.quote(str(self.run.path))}` ends "
            "the run without it, and `submit` then resumes it."
        )


def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"user {uid}"
