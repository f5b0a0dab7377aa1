"""The doctor's job as the login node sees it: asking for it, waiting for it, and ending it."""

import math
import re
import signal
import time
from collections.abc import Callable
from contextlib import suppress

from launcher.cluster import admission, environment, jobs, slurm, topology
from launcher.cluster.scripts import JobRequest
from launcher.config.fields import format_duration
from launcher.config.loading import Loaded
from launcher.config.schema import Config
from launcher.config.slurm import option_name
from launcher.doctor import supervisor
from launcher.doctor.findings import SHARE_IT
from launcher.doctor.folder import Scratch
from launcher.doctor.report import Diagnosis, failed, ok, upcoming, warning
from launcher.errors import InputError
from launcher.runs.logs import last_lines
from launcher.stages.signals import STOP_SIGNALS

TIME_LIMIT = 600
_OF_A_LONG_JOB = ("begin", "dependency", "time-min")
"""Options of sbatch that would hold the job back, or contradict its limit."""
_LONGEST_PAUSE = 60
_TO_END = 30
"""Seconds that a job gets to leave the folder, before that is removed."""


def request(config: Config, scratch: Scratch) -> tuple[Diagnosis, JobRequest | None]:
    """Slurm's verdict on the run's own jobs, and the doctor's job if Slurm would take that."""
    assert config.slurm
    ranks, own = topology.planned(config), config.slurm
    sbatch = {k: v for k, v in own.sbatch.items() if option_name(k) not in _OF_A_LONG_JOB}
    short = {"time": min(own.time or TIME_LIMIT, TIME_LIMIT), "sbatch": sbatch}
    wanted = JobRequest(
        "launcher-doctor",
        own.model_copy(update=short),
        scratch.job_log,
        ranks.nodes,
        ranks.ranks_per_node,
        cpus=4 if ranks.gpus else 2,
        memory=ranks.ranks_per_node * (6 if ranks.gpus else 2) * 2**30,
        requeue=False,
        supervises=True,
    )
    problems: list[str] = []
    warnings: list[str] = []
    job = None
    try:
        admission.check_request(config, every=True)
    except InputError as error:
        problems += error.problems
    try:
        job, warnings = admission.fitted(wanted, "doctor")
    except InputError as error:
        problems = problems or list(error.problems)
    if problems:
        fix = "Correct that key. `sinfo` lists the partitions, and the site's guide has its rules."
        return failed("request", " ".join(problems), fix), job
    message = "Slurm accepts the train job and the side jobs."
    if warnings:
        return warning("request", message, " ".join(warnings)), job
    return ok("request", message), job


def slurm_version() -> str | None:
    with suppress(slurm.SlurmError):
        return slurm.command("sbatch", "--version").split()[-1]
    return None


class QueuedJob:
    """Verdicts come through the folder. Slurm is asked less and less often."""

    def __init__(
        self,
        loaded: Loaded,
        scratch: Scratch,
        wanted: JobRequest,
        queue_timeout: int,
        say: Callable[[str], None],
    ) -> None:
        self._loaded, self._scratch, self._wanted = loaded, scratch, wanted
        self._queue_timeout, self._say = queue_timeout, say
        self.id: str | None = None
        self._cluster = environment.cluster_for(wanted.resources)
        self._pauses, self._next_question = slurm.pauses(_LONGEST_PAUSE), math.inf
        self._deadline, self._started, self._reason = math.inf, False, ""

    def start(self) -> None:
        # A job whose id was never heard could not be cancelled.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            self.id = jobs.queue(self._wanted, supervisor.job, str(self._scratch.path))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        self._say(f"Job {self.id} is queued. Ctrl-C cancels it.")
        self._next_question = time.monotonic() + next(self._pauses)
        self._deadline = time.monotonic() + self._queue_timeout

    def is_over(self) -> bool:
        """If the job ended before its checks did, this posts why."""
        if self._scratch.is_finished():
            return True
        if "setup" in self._scratch.checks():
            self._note_start()
        elif self._failed_entry():
            return self._end("failed")
        now = time.monotonic()
        if now >= min(self._next_question, self._deadline):
            self._next_question = now + next(self._pauses)
            with suppress(slurm.SlurmError):  # The deadline still holds.
                job = self._ask()
                if not (job and job.alive):
                    return self._end(f"ended as {job.state}" if job else "ended", job)
                if job.state != "PENDING":
                    self._note_start()
                elif job.reason not in (self._reason, "None"):
                    self._reason = job.reason
                    self._say(f"It is waiting in the queue ({job.reason}).")
        if now < self._deadline:
            return False
        if self._started:
            return self._end("outlasted its time limit")
        waited = format_duration(self._queue_timeout)
        message = f"Job {self.id} did not start within {waited} ({self._reason or 'no reason'})."
        fix = "Wait longer with --queue-timeout, or try the site's partition or QoS for short jobs."
        self._scratch.post(failed("setup", message, fix))
        return True

    def close(self) -> None:
        """Cancel the job unless it is ending by itself, and wait until it has left the folder."""
        if not self.id:
            return
        pause, deadline = 1.0, time.monotonic() + _TO_END
        try:
            if not self._scratch.is_finished():
                self._cancel()
            while time.monotonic() < deadline:
                time.sleep(pause)
                pause *= 2
                if not ((job := self._ask()) and job.alive):
                    return
            self._cancel()
        except slurm.SlurmError as error:
            self._say(f"Job {self.id} may still be there, as Slurm did not answer: {error}")

    def _ask(self) -> slurm.SlurmJob | None:
        assert self.id
        return slurm.job(self.id, self._cluster)

    def _cancel(self) -> None:
        assert self.id
        slurm.cancel([self.id], self._cluster)

    def _note_start(self) -> None:
        if not self._started:
            self._started = True
            self._deadline = time.monotonic() + TIME_LIMIT + 120

    def _said(self) -> list[str]:
        log = self._scratch.job_log
        lines = last_lines(log) if log in log.parent.iterdir() else []
        return [line.strip() for line in lines if line.strip()]

    def _failed_entry(self) -> int | None:
        entry = re.search(r"^error: entry (\d+) of slurm.setup", "\n".join(self._said()), re.M)
        return int(entry[1]) if entry else None

    def _end(self, how: str, job: slurm.SlurmJob | None = None) -> bool:
        done = self._scratch.checks()
        if "setup" not in done:
            self._scratch.post(self._early_end(how, job))
        elif name := upcoming(done):
            message = " ".join([f"Job {self.id} {how} during this check.", *self._said()[-1:]])
            state = job.state if job else ""
            fix = "Raise slurm.memory." if state == "OUT_OF_MEMORY" else "Try again."
            self._scratch.post(failed(name, message, f"{fix} The job's log may say more."))
        return True

    def _early_end(self, how: str, job: slurm.SlurmJob | None) -> Diagnosis:
        said = [line for line in self._said() if not line.startswith("error: entry ")]
        words = f" Its last words: {' '.join(said[-3:])}" if said else ""
        if entry := self._failed_entry():
            place = self._loaded.place(f"slurm.setup.{entry - 1}")
            return failed(
                "setup",
                f"Entry {entry} of slurm.setup ({place}) failed.{words}",
                "Correct or remove that line. It runs on a compute node, in a shell that has not "
                "read your profile.",
            )
        node = job and job.fields.get("BatchHost")
        if node and job and job.state == "FAILED" and not self._scratch.job_log.exists():
            message = f"{node} cannot see {self._scratch.path.parent}: the job left no log there."
            return failed("folder", message, SHARE_IT)
        return failed(
            "setup",
            f"Job {self.id} {how} before the launcher started in it.{words}",
            "Check that the lines of slurm.setup come to an end, and that compute nodes can run "
            "the interpreter with which you gave this command.",
        )
