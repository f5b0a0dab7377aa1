"""The jobs that were queued for a sweep, and whose turn it is in each."""

from typing import Literal

from pydantic import BaseModel

from launcher.runs.folder import RunFolder
from launcher.runs.records import JobOrigin, Stage, Submission
from launcher.runs.sweep import SweepFolder
from launcher.stages.stored_jobs import JobSurvey, StoredJobs


class Array(BaseModel):
    tasks: list[str]
    """Their ids. An array of one task is a plain job."""
    side_by_side: int
    """How many trials one task trains at the same time."""


class Chain(BaseModel):
    format: Literal[1] = 1
    origin: JobOrigin
    prepare: str | None = None
    arrays: list[Array] = []
    later: dict[Stage, str] = {}
    """The jobs of the winner's stages. One that has none runs in the job that has decided."""
    reached: int = -1
    """The array that has the current round."""
    turns: dict[str, list[str]] = {}
    """The trials of that round, by task."""
    goals: dict[str, int | None] = {}
    """The step that each of them is to reach. None is its end."""
    repeated: list[str] = []
    """Those of them that had failed to reach it in the round before."""
    over: bool = False
    """Whether no more trials will train."""

    @classmethod
    def of(cls, sweep: SweepFolder) -> "Chain | None":
        return RunFolder(sweep.path).read("jobs", cls)

    def store(self, sweep: SweepFolder) -> None:
        RunFolder(sweep.path).write("jobs", self)

    @property
    def ids(self) -> list[str]:
        return [*filter(None, [self.prepare]), *self.tasks_from(0), *self.later.values()]

    def tasks_from(self, array: int) -> list[str]:
        return [task for one in self.arrays[array:] for task in one.tasks]

    def jobs(self, sweep: SweepFolder, survey: JobSurvey | None = None) -> StoredJobs:
        """A sweep's jobs are known for its own in the same way as a run's."""
        submission, survey = Submission(stages=[], origin=self.origin), survey or JobSurvey()
        survey.include(submission, *self.ids)
        return StoredJobs(RunFolder(sweep.path), submission, survey)
