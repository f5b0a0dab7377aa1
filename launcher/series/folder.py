"""Where everything of a series lies.

series.json    an entry for every run, also for those that were pruned
current        a link to the served run; it alone says which that is
run-0001/      ordinary run folders, each with its snapshot in data/
.base/         links to the base, which `current` names after the first model's rollback
"""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from launcher import atomic, locks
from launcher.errors import InputError
from launcher.migrations import series as released
from launcher.runs import stored
from launcher.runs.folder import RunFolder
from launcher.runs.moves import is_numbered
from launcher.series.history import History, Notice, RunEntry

COPY = "series"
"""The record in which a run holds its own entry, so that the history can be put together again."""
_BASE = ".base"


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
        entries = series.history().runs if is_numbered(run.path) else []
        return series if any(run.path.name == one.name for one in entries) else None

    def exists(self) -> bool:
        """Also if its history is lost: only `retrain` leaves that lock beside a run."""
        if stored.read(self._file, History):
            return True
        marked = self._file.exists() or self._decision_file.exists()
        return any(marked or run.record_file(COPY).exists() for run in self._folders())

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
        """The run that is served. Before the first, and after its rollback, there is none."""
        name = self.link.readlink().name if self.link.is_symlink() else None
        return None if name == _BASE else name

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

    @property
    def has_lost_base(self) -> bool:
        """Whether it serves the base, which is no longer where it was."""
        is_served = self.link.is_symlink() and self.link.readlink().name == _BASE
        return is_served and not (self.link / "merged").exists()

    def switch_to_base(self, base: Path) -> None:
        """A server finds it under the name by which it finds a run's whole model."""
        (folder := self.path / _BASE).mkdir(exist_ok=True)
        for name in ("merged", "model"):
            (partial := atomic.partial_path(folder / name)).symlink_to(base)
            partial.replace(folder / name)
        self.switch(_BASE)

    def history(self) -> History:
        if history := stored.read(self._file, History):
            return history
        if self.exists():
            return self._put_together()
        for copy in filter(os.path.lexists, stored.copies(self._file)):
            raise InputError(f"{copy} is not the launcher's. Move it away.")
        return History()

    @property
    def damage(self) -> str | None:
        if self._is_damaged() and self.exists():
            source = "its spare copy" if stored.read(self._file, History) else "the runs' folders"
            return f"{self._file} was missing or damaged, so the history is taken from {source}"
        return None

    def keep_history_safe(self) -> None:
        """Write anew whichever of the history's copies is lost."""
        runs = self.newest_first()
        if self._is_damaged() or not all(run.record_file(COPY).exists() for run in runs):
            with self.editing():
                pass
        stored.keep_twice(self._file)

    @contextmanager
    def editing(self) -> Iterator[History]:
        """The history, which is written back. The link is switched only inside this block."""
        with self.lock("history"):
            history, damage = self.history(), self.damage
            yield history
            if damage:
                history.notices.append(Notice(event="repaired", text=damage))
                if os.path.lexists(self._file):  # It may be an edit.
                    self._file.rename(atomic.partial_path(self._file).with_suffix(".damaged"))
            stored.write(self._file, history)
            for entry in history.runs:
                copy, run = History(runs=[entry], shares=history.shares), self.run(entry.name)
                if not entry.pruned and run.exists() and run.read(COPY, History) != copy:
                    with suppress(OSError):  # It may be a colleague's.
                        run.write(COPY, copy)

    def _is_damaged(self) -> bool:
        try:
            History.model_validate_json(self._file.read_bytes())
        except (FileNotFoundError, IsADirectoryError, ValueError):
            return True
        return False

    def _put_together(self) -> History:
        """The entries of pruned runs are gone."""
        history = History()
        for run in reversed(list(self._folders())):
            copy = run.read(COPY, History)
            own = copy and copy.get(run.path.name)
            history.runs.append(
                own or RunEntry.model_validate(released.entry(run.path, self.current()))
            )
            history.shares |= copy.shares if copy else {}
        return history

    def lock(self, name: str) -> AbstractContextManager[None]:
        """It gives no warning, which cron would mail at every call. The runs carry it."""
        return locks.held(self.path / ".locks" / name, warn=None)

    def decision_lock(self) -> AbstractContextManager[None]:
        """Held while deciding whether to start a run, and until it is submitted. Raises `Busy`."""
        return locks.held(self._decision_file, wait=False, warn=None)

    @property
    def _decision_file(self) -> Path:
        # Earlier releases lock the same file, and it marks a series that has lost its history.
        return self.path / ".locks" / "ticking"

    def _folders(self) -> Iterator[RunFolder]:
        names = (path.name for path in self.path.glob("run-*") if is_numbered(path))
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
