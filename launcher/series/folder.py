"""Where everything of a series lies, and what it remembers of its runs.

series.json    an entry for every run, also for those that were pruned
current        a link to the served run; it alone says which that is
run-0001/      ordinary run folders, each with its snapshot in data/
"""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from filelock import FileLock
from pydantic import BaseModel, Field

from launcher import atomic
from launcher.errors import InputError
from launcher.runs import stored
from launcher.runs.folder import RunFolder

_RUN = r"run-\d+"


class Inputs(BaseModel):
    """Fingerprints of what a run was made from, apart from the settings of its training."""

    data: str
    base: str
    settings: str
    judging: str
    """Of `evaluate` and the gate, a change of which needs no training."""


class Check(BaseModel):
    passed: bool
    text: str


class Verdict(BaseModel):
    metric: str
    candidate: float
    incumbent: float
    """The current model's figure, or at first the base's."""
    checks: list[Check]

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    def __str__(self) -> str:
        return "; ".join(check.text for check in self.checks if check.passed == self.passed)


class Failure(BaseModel):
    submission: int
    text: str
    told: bool = False


class Entry(BaseModel):
    name: str = Field(pattern=f"^{_RUN}$")
    started: float = Field(default_factory=time.time)
    why: str
    inputs: Inputs
    against: str | None
    """The run that was current when this one began: its rival, and what a rollback returns to."""
    outcome: Literal["promoted", "rejected", "rolled back"] | None = None
    verdict: Verdict | None = None
    failures: list[Failure] = Field(default_factory=list)
    gpu_hours: float | None = None
    submissions: int = 0
    in_vain: int = 0
    """How many of those in a row found the run no further than the one before."""
    reached: tuple[int, int] = (0, 0)
    """The stages and saved steps that the last submission found."""
    told: str | None = None
    """The outcome that people were last told of."""
    pruned: bool = False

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


class History(BaseModel):
    format: Literal[1] = 1
    runs: list[Entry] = Field(default_factory=list)
    shares: dict[int, float] = Field(default_factory=dict)
    """For a `data.eval_size` that is a number of rows, the share which it stood for at first."""

    def __getitem__(self, name: str) -> Entry:
        return next(entry for entry in self.runs if entry.name == name)


@dataclass(frozen=True)
class Series:
    path: Path

    @classmethod
    def open(cls, path: Path) -> "Series":
        series = cls(path.absolute())
        if not series.exists():
            raise InputError(f"{path} is not a series. Give the `output` of a `retrain`.")
        return series

    @classmethod
    def of(cls, run: RunFolder) -> "Series | None":
        series = cls(run.path.parent)
        entries = series.history().runs if re.fullmatch(_RUN, run.path.name) else []
        return series if any(run.path.name == one.name for one in entries) else None

    def exists(self) -> bool:
        """Also if its history is lost: only `retrain` leaves that lock beside a run."""
        marked = self._file.exists() or Path(self.ticking().lock_file).exists()
        return bool(stored.read(self._file, History) or (marked and any(self._folders())))

    @property
    def link(self) -> Path:
        return self.path / "current"

    def run(self, name: str) -> RunFolder:
        return RunFolder(self.path / name)

    def newest_first(self) -> Iterator[RunFolder]:
        """The runs that were submitted and are still there."""
        if history := stored.read(self._file, History):
            return filter(RunFolder.exists, (self.run(one.name) for one in reversed(history.runs)))
        return self._folders() if self.exists() else iter(())

    def current(self) -> str | None:
        return self.link.readlink().name if self.link.is_symlink() else None

    def relies_on(self, name: str) -> bool:
        """Whether that run is served, or may be again after a rollback."""
        history = self.history()
        served = {self.current(), *(entry.against for entry in history.runs)}
        return name in served or history[name].outcome == "promoted"

    def switch(self, name: str) -> None:
        """Readers see the old model or the new one. The link is relative, so a series can move."""
        partial = atomic.partial_path(self.link)
        partial.symlink_to(name)
        partial.replace(self.link)
        atomic.sync(self.path)

    def history(self) -> History:
        if history := stored.read(self._file, History):
            return history
        if self.exists():
            raise InputError(
                f"{self._file} is missing or damaged, and with it the series' history. Its models "
                "are untouched. Restore the file, or give `retrain` another output."
            )
        if os.path.lexists(self._file):
            raise InputError(f"{self._file} is not the launcher's. Move it away.")
        return History()

    def keep_history_twice(self) -> None:
        stored.keep_twice(self._file)

    @contextmanager
    def editing(self) -> Iterator[History]:
        """The history, which is written back. The link is switched only inside this block."""
        with FileLock(self.path / ".locks" / "history"):
            history = self.history()
            yield history
            stored.write(self._file, history)

    def ticking(self) -> FileLock:
        """Held while deciding whether to start a run, and until it is submitted."""
        return FileLock(self.path / ".locks" / "ticking")

    def _folders(self) -> Iterator[RunFolder]:
        names = (path.name for path in self.path.glob("run-*") if re.fullmatch(_RUN, path.name))
        runs = map(self.run, sorted(names, key=lambda name: -int(name.removeprefix("run-"))))
        return filter(RunFolder.exists, runs)

    @property
    def _file(self) -> Path:
        return self.path / "series.json"


def run_at(path: Path) -> RunFolder:
    """The run in this folder, or the newest of the series in it."""
    return next(Series(path.absolute()).newest_first(), None) or RunFolder.open(path)


def rival(run: RunFolder) -> RunFolder | None:
    """The model that a run of a series has to match, unless that is the base."""
    series = Series.of(run)
    name = series and series.history()[run.path.name].against
    return series.run(name) if series and name else None
