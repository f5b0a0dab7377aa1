"""What a series remembers of its runs."""

import time
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, model_validator

from launcher.evaluation.paired import Difference
from launcher.migrations import renamed
from launcher.runs.moves import RUN

Event = Literal["promoted", "rejected", "held", "rolled back", "repaired", "failed"]


class Inputs(BaseModel):
    """Fingerprints of what a run was made from, apart from the settings of its training."""

    data: str
    base: str
    settings: str
    evaluation: str
    """Of `evaluate` and the gate, a change of which needs no training."""


class Check(BaseModel):
    passed: bool
    text: str
    on_earlier_rows: bool = False


class Verdict(BaseModel):
    metric: str
    candidate: float
    incumbent: float
    """The current model's figure, or at first the base's."""
    rows: int | None = None
    interval: Difference | None = None
    interval_of: str | None = None
    """The metric, or the loss where a command gives the metric as one number."""
    checks: list[Check]
    """The first is that of the metric."""

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    @property
    def fails_only_on_earlier_rows(self) -> bool:
        return not self.passed and all(one.passed or one.on_earlier_rows for one in self.checks)

    def __str__(self) -> str:
        decisive = [check.text for check in self.checks if check.passed == self.passed]
        return "; ".join(dict.fromkeys([*decisive, *(check.text for check in self.checks[:1])]))


class Failure(BaseModel):
    submission: int
    text: str
    notified: bool = False


class RunEntry(BaseModel):
    name: str = Field(pattern=f"^{RUN}$")
    started: float = Field(default_factory=time.time)
    why: str
    inputs: Inputs
    against: str | None
    """The run that was current when this one began: its rival, and what a rollback returns to."""
    outcome: Literal["promoted", "rejected", "held", "rolled back", "lost"] | None = None
    verdict: Verdict | None = None
    warnings: list[str] = Field(default_factory=list)
    """The run's own when it last ended. It may be pruned before people are notified of it."""
    failures: list[Failure] = Field(default_factory=list)
    gpu_hours: float | None = None
    submissions: int = 0
    without_progress: int = 0
    """How many of those in a row found the run no further than the one before."""
    reached: tuple[int, int] = (0, 0)
    """The stages and saved steps that the last submission found."""
    notified: str | None = None
    """The outcome that people were last notified of."""
    pruned: bool = False
    data_accepted: bool = False
    """The user has accepted that its data lacks rows of the current model's."""
    excused: bool = False
    """The user has accepted that it may do worse on rows that the current model has an edge on."""
    hold_lifted: bool = False
    """After it was rolled back, the user has allowed promotions again."""

    @property
    def number(self) -> int:
        return int(self.name.removeprefix("run-"))

    @property
    def summary(self) -> tuple[str, str]:
        """What became of the run in a word, and why."""
        if self.outcome:
            return self.outcome, str(self.verdict or "")
        if self.failures and self.failures[-1].submission == self.submissions:
            return "failed", self.failures[-1].text
        return "undecided", ""


class Notice(BaseModel):
    event: Event
    text: str


class History(BaseModel):
    format: Literal[2] = 2
    runs: list[RunEntry] = Field(default_factory=list)
    shares: dict[int, float] = Field(default_factory=dict)
    """For a `data.eval_size` that is a number of rows, the share which it stood for at first."""
    base: Path | None = None
    """The config's, which is served if no run is left."""
    notices: list[Notice] = Field(default_factory=list)
    """What happened to the series as a whole, of which people are yet to be notified."""
    owed: str | None = None
    """Why the next `retrain` has to train, whatever the data."""
    hook_owed: bool = False
    """`retrain` has switched the link, and `on_promote` has not yet succeeded."""

    @model_validator(mode="before")
    @classmethod
    def _migrated(cls, stored: Any) -> Any:
        return renamed.history(stored)

    def __getitem__(self, name: str) -> RunEntry:
        return next(entry for entry in self.runs if entry.name == name)

    def get(self, name: str | None) -> RunEntry | None:
        return next((entry for entry in self.runs if entry.name == name), None)

    @property
    def holding(self) -> RunEntry | None:
        """The run whose rollback holds promotions."""
        for entry in reversed(self.runs):
            if entry.outcome == "promoted":
                break
            if entry.outcome == "rolled back" and not entry.hold_lifted:
                return entry
        return None
