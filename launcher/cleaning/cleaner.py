"""Finding out what can go, and then deleting that and no more."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from launcher import manifest
from launcher.cleaning import outputs, tokens
from launcher.cleaning.items import Cleaning, Kind, Removable, size
from launcher.cleaning.needs import UNREADABLE, Needs
from launcher.errors import InputError, RunError, explained
from launcher.runs import locks
from launcher.runs.folder import RunFolder

_OF_A_RUN: tuple[Kind, ...] = ("checkpoints", "merged")


@dataclass(frozen=True)
class Cleaner:
    runs: list[RunFolder]
    """By their real paths."""
    kinds: Collection[Kind]
    unused_days: float
    given_up: list[RunFolder] = field(default_factory=list)
    caches: list[Path] = field(default_factory=list)
    """Besides those of the runs."""

    def look(self) -> Cleaning:
        """It changes nothing."""
        needs, caches = self._needs()
        with manifest.trusting_times():  # All is verified before it is deleted.
            items = [item for run in self.runs for item in self._of_run(run, needs)]
        if "cache" in self.kinds:
            entries = (entry for cache in caches for entry in tokens.entries(cache))
            items += [tokens.look(entry, needs, self.unused_days) for entry in entries]
        return Cleaning(items=items, run_bytes={str(run.path): size(run.path) for run in self.runs})

    def free(self, shown: Cleaning) -> None:
        """Delete what `shown` says would go, and note the outcome in it.

        The user may have taken an hour to agree, so each thing is looked at again.
        """
        needs, _ = self._needs()
        for item in shown.going:
            try:
                item.kept = self._free(item, needs)
                item.deleted = not item.kept
            except UNREADABLE as error:
                item.kept = _problem(error)
                shown.errors.append(f"{item.path} was not deleted: {item.kept}")

    def _free(self, item: Removable, needs: Needs) -> str | None:
        if item.kind == "cache":
            needs.add_users_of(item.path.parent)
            if not (kept := tokens.look(item.path, needs, self.unused_days).kept):
                tokens.delete(item.path)
            return kept
        run = RunFolder(item.path.parent)
        with locks.submitting(run):  # No extension or merge stage begins meanwhile.
            now = outputs.look(run, item.kind, needs, needs.of_run(run))
            if now and not now.kept:
                outputs.delete(run, item.kind)
        return now.kept if now else None

    def _needs(self) -> tuple[Needs, list[Path]]:
        needs = Needs(self.runs, self.given_up)
        own = ((run, needs.plans[run].data.cache) for run in self.runs if run in needs.plans)
        # Tokens that lie in a run of a series go with that run.
        shared = (
            entry.parent for run, entry in own if not entry.resolve().is_relative_to(run.path)
        )
        caches = list(dict.fromkeys(cache.resolve() for cache in (*self.caches, *shared)))
        for cache in caches:
            needs.add_users_of(cache)
        return needs, caches

    def _of_run(self, run: RunFolder, needs: Needs) -> Iterator[Removable]:
        try:
            held = needs.of_run(run)
        except UNREADABLE as error:
            held = _problem(error)
        for kind in (kind for kind in _OF_A_RUN if kind in self.kinds):
            try:
                item = outputs.look(run, kind, needs, held)
            except UNREADABLE as error:
                item = Removable(kind=kind, path=run.path / kind, bytes=0, kept=_problem(error))
            if item:
                yield item


def _problem(error: InputError | RunError | OSError) -> str:
    return error.problems[0] if isinstance(error, InputError) else explained(error)
