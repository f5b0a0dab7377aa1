"""Who still needs a run's files: the run itself, its series or sweep, or another run."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from launcher.errors import InputError, RunError
from launcher.runs import cache_users, length
from launcher.runs.folder import RunFolder
from launcher.runs.plan import Plan
from launcher.runs.sweep import SweepFolder
from launcher.series.folder import Series
from launcher.stages.status import status
from launcher.stages.stored_jobs import JobSurvey
from launcher.sweeps.slurm import control
from launcher.sweeps.status import is_under_way

UNREADABLE = (InputError, RunError, OSError)


class Needs:
    """As they are at one moment. Make a new one to ask again."""

    def __init__(self, runs: list[RunFolder], given_up: Iterable[RunFolder] = ()) -> None:
        """The runs that are `given_up` need not stay resumable."""
        self.runs, self._given_up = runs, set(given_up)
        self._survey = JobSurvey(runs)
        for sweep in set(filter(None, map(SweepFolder.of, runs))):
            with suppress(*UNREADABLE):
                control.include(self._survey, sweep.path)

    def of_run(self, run: RunFolder) -> str | None:
        """Why all of it stays. Raises where that cannot be told."""
        now, sweep = status(run, strict=True, survey=self._survey), SweepFolder.of(run)
        if now.active:
            return f"the run is {now.state}"
        if sweep and is_under_way(sweep, self._survey):
            return "its sweep is under way"
        if reason := _of_series(run):
            return reason
        if length.is_extending(run):
            return "the run is being extended"
        if now.state == "completed":
            return None
        if run.record("train").state == "completed":
            return f"the run's {now.stage} stage has {now.state}"
        if run in self._given_up:
            return None
        return f"the {'trial' if sweep else 'run'} can be resumed; see --unfinished"

    def of_folder(self, folder: Path) -> str | None:
        """Which run starts from a model or an adapter in it."""
        real = folder.resolve()
        users = (run for start, run in self._starts if start.is_relative_to(real))
        return next((f"{run.path} starts from it" for run in users), None)

    def of_entry(self, entry: Path) -> str | None:
        """Which run will read this entry of the token cache again."""
        for run, plan in self.plans.items():
            if plan.data.cache.name == entry.name and not _is_over(run):
                return f"{run.path} needs it"
        for user in cache_users.of(entry.parent):
            if user.entry == entry and not (user.run and _is_known_or_gone(user.run, self.plans)):
                return f"{user.run or user.note} cannot be read, and may need it"
        return None

    @cached_property
    def plans(self) -> dict[RunFolder, Plan]:
        """Of these runs, of those beside them, and of all that have used the same caches."""
        beside = (run for home in {_home(run) for run in self.runs} for run in _runs_in(home))
        return dict(_plans([*self.runs, *beside]))

    def add_users_of(self, cache: Path) -> None:
        noted = {RunFolder(user.run) for user in cache_users.of(cache) if user.run}
        self.plans.update(_plans(noted - self.plans.keys()))

    @cached_property
    def _starts(self) -> list[tuple[Path, RunFolder]]:
        return [
            (model.path.resolve(), run)
            for run, plan in self.plans.items()
            for model in (plan.model, plan.init_from, *plan.other_models.values())
            if model
        ]


def _home(run: RunFolder) -> Path:
    """The folder that holds the run, or its sweep or series."""
    with suppress(*UNREADABLE):
        return (SweepFolder.of(run) or Series.of(run) or run).path.parent
    return run.path.parent


def _runs_in(home: Path) -> Iterator[RunFolder]:
    """With those of its sweeps and series. No deeper, for it may be all of a scratch disk."""
    for place in ("*", "*/trials/*", "*/run-*"):
        with suppress(OSError):
            yield from (RunFolder(state.parent.resolve()) for state in home.glob(f"{place}/state"))


def _plans(runs: Iterable[RunFolder]) -> Iterator[tuple[RunFolder, Plan]]:
    for run in dict.fromkeys(runs):
        with suppress(*UNREADABLE):
            if plan := run.stored_plan():
                yield run, plan


def _of_series(run: RunFolder) -> str | None:
    if not (series := Series.of(run)):
        return None
    if series.relies_on(run.path.name):
        return "its series serves it, or may roll back to it"
    return "its series may still promote it" if run == next(series.newest_first(), None) else None


def _is_over(run: RunFolder) -> bool:
    """By its records, since its job may be on a cluster that cannot be asked."""
    with suppress(*UNREADABLE):
        states = {run.record(stage).state for stage in run.submission().stages}
        if run.record("train").state in ("stopped", "failed") and not run.saved_step():
            # It starts anew if it is submitted again, unless its sweep has still to start it.
            return not (sweep := SweepFolder.of(run)) or sweep.winner() is not None
        return states == {"completed"} and not (length.is_extending(run) or _of_series(run))
    return False


def _is_known_or_gone(path: Path, plans: dict[RunFolder, Plan]) -> bool:
    try:
        return RunFolder(path) in plans or not RunFolder(path).state.exists()
    except OSError:
        return False
