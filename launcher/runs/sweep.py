"""Where everything of one sweep lies, and what it stores about itself."""

import os
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from launcher import locks
from launcher.errors import InputError
from launcher.runs import stored
from launcher.runs.folder import RunFolder


class Trial(BaseModel):
    name: str
    """Its folder's, in `trials/`."""
    values: dict[str, Any]
    """Of the swept keys, as they were written."""
    setting: str
    """Its name without the seed. Trials that share it are ranked by their mean."""
    steps: int
    """Its full length. For large data this is an estimate."""
    rungs: list[int] = Field(default_factory=list)
    """Its step at each of the sweep's rungs."""
    retried: float | None = None
    """The time of a failure that no longer counts, since the sweep was submitted again."""

    def step_at(self, rung: int) -> int | None:
        """None is its end, which is the rung after the last."""
        return self.rungs[rung] if rung < len(self.rungs) else None


class SweepRecord(BaseModel):
    format: Literal[1] = 1
    keys: list[str]
    """The swept keys, dotted."""
    trials: list[Trial]
    """Those of the last submission. `trials/` may hold others, whose values were taken out."""
    rungs: list[float] = Field(default_factory=list)
    """Shares of a trial's length. There are none without halving."""
    factor: int = 3
    metric: str | None = "loss"
    """Without its `eval_`. None if no winner is picked."""
    higher_is_better: bool = False
    unranked: str | None = None
    """Why no winner is picked, where the user has not asked for that."""
    examples: dict[str, int] = Field(default_factory=dict)
    """By token cache, the count that the rungs' steps rest on. It may have been an estimate."""
    warnings: list[str] = Field(default_factory=list)

    def trial(self, name: str) -> Trial:
        return next(trial for trial in self.trials if trial.name == name)


@dataclass(frozen=True)
class SweepFolder:
    path: Path

    @classmethod
    def of(cls, run: RunFolder) -> "SweepFolder | None":
        """The sweep that this run is a trial of."""
        real = run.path.resolve()
        sweep = cls(real.parent.parent)
        return sweep if real.parent == sweep.trials and sweep.exists() else None

    def exists(self) -> bool:
        return any(copy.is_file() for copy in stored.copies(self.record_file))

    @property
    def trials(self) -> Path:
        return self.path / "trials"

    @property
    def best(self) -> Path:
        return self.path / "best"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def state(self) -> Path:
        return self.path / "state"

    @property
    def record_file(self) -> Path:
        return self.state / "sweep.json"

    @property
    def cancel_marker(self) -> Path:
        return self.state / "cancelled"

    def is_cancelled(self) -> bool:
        return RunFolder(self.path).is_cancelled()

    def record(self) -> SweepRecord:
        if record := stored.read(self.record_file, SweepRecord):
            return record
        raise InputError(
            f"{self.record_file} is missing or damaged. Submit the sweep's config again, which "
            "writes it anew and keeps the trials."
        )

    def store(self, record: SweepRecord) -> None:
        stored.write(self.record_file, record)

    def trial(self, name: str) -> RunFolder:
        return RunFolder(self.trials / name)

    def runs(self) -> list[RunFolder]:
        return [self.trial(trial.name) for trial in self.record().trials]

    def winner(self) -> RunFolder | None:
        """The trial that `best` links to. Any other link, or a folder there, is the user's."""
        target = self.best.readlink() if self.best.is_symlink() else Path()
        return self.trial(target.name) if target.parent == Path(self.trials.name) else None

    def link_best(self, name: str | None) -> None:
        """The link is relative, so that the folder can be moved."""
        if name:
            partial = self.state / f".best.{os.getpid()}"
            partial.unlink(missing_ok=True)
            partial.symlink_to(Path(self.trials.name, name))
            partial.replace(self.best)
        elif self.winner():
            self.best.unlink()

    def submitting(self) -> AbstractContextManager[None]:
        """Held while the record and the trials are written, and until they are queued."""
        return locks.held(self.path / ".locks" / "submitting", warn=None)

    def working(self) -> AbstractContextManager[None]:
        """Held by a command that runs the trials on its own machine."""
        return locks.held(self.path / ".locks" / "working", warn=None)

    def is_worked_on(self) -> bool:
        return locks.is_held(self.path / ".locks" / "working")
