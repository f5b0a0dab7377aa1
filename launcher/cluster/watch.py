"""The two clocks that a supervisor keeps: for ranks that hang, and for the job's time limit."""

import contextlib
import math
import time

from launcher.cluster import slurm
from launcher.runs.attempts import Mailbox
from launcher.runs.records import Attempt, Fault


def heartbeat_interval(hang_timeout: int) -> float:
    return min(hang_timeout / 10, 60)


class HangWatch:
    """It only compares a rank's counters with their last values, so clocks need not agree."""

    def __init__(
        self, mailbox: Mailbox, attempt: Attempt, timeout: int, start_timeout: int
    ) -> None:
        self._mailbox, self._attempt = mailbox, attempt
        self._timeout, self._start_timeout = timeout, max(timeout, start_timeout)
        self._started = self._looked = time.monotonic()
        self._progress: dict[int, tuple[int, float]] = {}
        self._heartbeats: dict[int, tuple[int, float]] = {}

    def fault(self) -> Fault | None:
        now = time.monotonic()
        if now - self._looked < heartbeat_interval(self._timeout):
            return None
        if now - self._looked > self._timeout / 2:
            # This process stood still too: Slurm had suspended the job.
            self._progress, self._heartbeats, self._started = {}, {}, now
        self._looked = now
        for rank, heartbeat in self._mailbox.heartbeats().items():
            for seen, value in (
                (self._progress, heartbeat.progress),
                (self._heartbeats, heartbeat.counter),
            ):
                if rank not in seen or seen[rank][0] != value:
                    seen[rank] = (value, now)
        absent = [r for r in range(self._attempt.layout.ranks) if r not in self._progress]
        if absent and now - self._started > self._start_timeout:
            return self._hang(absent[0], f"it did not start within {self._start_timeout} s")
        # A rank may wait long for a slower one, so it is enough that any of them gets on.
        moved = max((since for _, since in self._progress.values()), default=now)
        silent = {rank: now - since for rank, (_, since) in self._heartbeats.items()}
        if max([now - moved, *silent.values()]) <= self._timeout:
            return None
        frozen = [rank for rank, seconds in silent.items() if seconds > self._timeout / 2]
        what = "its process was frozen" if frozen else "the ranks made no progress"
        return self._hang(min(frozen, default=None), f"{what} for {self._timeout} s")

    def _hang(self, rank: int | None, message: str) -> Fault:
        return Fault(
            kind="hang",
            message=message,
            advice="Each rank's log ends with its stack. If it was only slow, raise "
            "train.hang_timeout.",
            rank=rank,
            node=None if rank is None else self._attempt.node_of(rank),
        )


class TimeLimit:
    """Asks Slurm at the start, and again shortly before the end, as a limit can be extended."""

    def __init__(self, job_id: str, margin: int | None) -> None:
        self._job_id, self._chosen_margin = job_id, margin
        self._end = math.inf
        self._next_question = 0.0
        self.margin = self.whole = 0.0

    def seconds_left(self) -> float:
        now = time.monotonic()
        if now >= self._next_question:
            self._next_question = now + 30
            with contextlib.suppress(slurm.SlurmError):
                self._ask(now)
        return self._end - now

    def _ask(self, now: float) -> None:
        job = slurm.own_job(self._job_id)
        if job is None or job.limit is None or job.seconds_left is None:
            self._end, self._next_question = math.inf, now + 1800
            return
        self._end, self.whole = now + job.seconds_left, job.limit
        self.margin = self._chosen_margin or min(180, job.limit / 4)
        self._next_question = now + min(max((job.seconds_left - self.margin) / 2, 30), 1800)
