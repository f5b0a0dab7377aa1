"""A run's status over time, without burdening Slurm's controller."""

import time

from launcher.cluster import slurm
from launcher.runs import logs
from launcher.runs.folder import RunFolder
from launcher.stages import endings
from launcher.stages.status import Status, status
from launcher.stages.stored_jobs import StoredJobs

_WITHOUT_SLURM = 2.0
_EAGER_SECONDS = 60


class Watch:
    """It looks at the folder. Slurm is asked when that has news, and otherwise ever less often."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._seen = self._news()
        self._begin()

    def look(self) -> Status:
        if (news := self._news()) != self._seen:
            self._seen = news
            self._begin()
        elif time.monotonic() >= self._due:
            self._ask()
        return self.status

    def sleep(self, deadline: float = float("inf")) -> None:
        now = time.monotonic()
        time.sleep(max(min(0.5 if now - self._since < _EAGER_SECONDS else 2, deadline - now), 0))

    def _begin(self) -> None:
        self._since, self._pauses = time.monotonic(), slurm.pauses()
        self._ask()

    def _ask(self) -> None:
        self.status: Status = status(self._run)
        on_slurm = any(stage.job for stage in self.status.stages)
        self._due = time.monotonic() + (next(self._pauses) if on_slurm else _WITHOUT_SLURM)

    def _news(self) -> list[object]:
        """What changes when a job begins or ends, but not as it gets on with its work."""
        run, jobs = self._run, StoredJobs.of(self._run)
        news: list[object] = [jobs.submission.jobs]
        for stage in jobs.submission.stages:
            record = run.record(stage)
            news.append(record.state)
            if record.state != "completed":
                if job := jobs.submission.jobs.get(stage):
                    said = logs.last_lines(run.stage_log(stage), record.log_offset)
                    news += [record.state == "pending" and bool(said), endings.in_log(jobs, job)]
                break
        return news
