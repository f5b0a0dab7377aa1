"""Submitting the runs of a series: a new one on a snapshot of the data, or an earlier one again."""

import itertools
import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace

from launcher.config.loading import Loaded
from launcher.config.schema import AdapterConfig, Config
from launcher.errors import InputError
from launcher.retrain import snapshot
from launcher.retrain.inputs import Found
from launcher.runs.plan import PinnedFile
from launcher.runs.records import StageRecord
from launcher.series import pruning
from launcher.series.folder import Series
from launcher.series.history import RunEntry
from launcher.series.settings import require_enough_rows
from launcher.stages import claim, requests, submission


@dataclass
class Starter:
    series: Series
    loaded: Loaded
    held: ExitStack
    """Takes the lock of a run that this process is to carry out."""

    @property
    def config(self) -> Config:
        return self.loaded.config

    def start(self, found: Found, why: str, accepted: bool, excused: bool) -> tuple[str, list[str]]:
        """The new run's name, and the warnings of its checks."""
        with self.series.editing() as history:
            last = history.runs[-1] if history.runs else None
            earlier = snapshot.files_of(self.series.run(last.name)) if last else []
            number = last.number if last else 0
            names = (f"run-{n:04}" for n in itertools.count(number + 1))
            name = next(name for name in names if not os.path.lexists(self.series.path / name))
            entry = RunEntry(name=name, why=why, inputs=found.inputs, against=self.series.current())
            entry.data_accepted, entry.excused = accepted, excused
            history.runs.append(entry)
        run, taken = self.series.run(name), None
        try:
            taken = snapshot.take(run, self.config.data, found.parts, earlier)
            data = taken.data.model_copy(update={"eval_size": self._lasting_split(taken.files)})
            own = {"output": run.path, "data": data, "adapter": self._warmed(entry, found)}
            config = self.config.model_copy(update=own)
            warnings = self._submit(config, found, taken.in_users_terms)
        except BaseException as error:
            if not run.exists():
                self.discard(entry)
            if taken and isinstance(error, InputError):
                raise InputError(*map(taken.in_users_terms, error.problems)) from None
            raise
        with self.series.editing() as history:
            history[name].submissions, history.owed = 1, None
            history.base = found.base.path
        pruning.prune(self.series, self.config.retrain.keep)
        return name, warnings

    def resume(
        self, last: RunEntry, found: Found, reached: tuple[int, int], without_progress: int
    ) -> list[str]:
        """On its own snapshot, but with today's resources, secrets and gate. Returns warnings."""
        run = self.series.run(last.name)
        stored = run.config()
        with self.series.editing() as history:
            entry = history[last.name]
            if entry.outcome in ("rejected", "held", "lost"):
                run.write("promote", StageRecord())
                entry.outcome = entry.verdict = entry.notified = None
        own = {"output": run.path, "data": stored.data, "adapter": stored.adapter}
        warnings = self._submit(self.config.model_copy(update=own), found, str)
        with self.series.editing() as history:
            entry = history[last.name]
            entry.inputs.evaluation = found.inputs.evaluation
            entry.without_progress, entry.reached = without_progress, reached
            entry.submissions += 1
        return warnings

    def discard(self, entry: RunEntry) -> None:
        pruning.delete(self.series.run(entry.name))
        with self.series.editing() as history:
            history.runs = [other for other in history.runs if other.name != entry.name]

    def _submit(self, config: Config, found: Found, worded: Callable[[str], str]) -> list[str]:
        loaded = replace(self.loaded, config=config)
        report = claim.checked(loaded, restart=False)
        require_enough_rows(loaded, report.data)
        # Warnings about the snapshot's own paths are left out: `found` has them for the user's.
        own = (
            one for one in report.warnings if not any(map(one.endswith, report.plan.data.warnings))
        )
        report.warnings = [*map(worded, own), *found.warnings]
        if config.slurm:
            wanted = submission.job_requests(config, report, requests.stages(config, report.plan))
            submission.queue(loaded, report, wanted, restart=False)
        else:
            self.held.enter_context(submission.taken_on(loaded, report, False, None, []))
        return report.warnings

    def _lasting_split(self, files: list[PinnedFile]) -> float | None:
        """A number of rows would hand held-out rows to training as the data grows; a share not."""
        size = self.config.data.eval_size
        if not isinstance(size, int):
            return size
        history = self.series.history()
        share = history.shares.get(size) if len(history.runs) > 1 else None
        if share := share or snapshot.share_for(size, snapshot.row_hashes(self.config, files)):
            with self.series.editing() as history:
                history.shares[size] = share
        return share or size  # the checks refuse a number that leaves nothing to train on

    def _warmed(self, entry: RunEntry, found: Found) -> AdapterConfig:
        adapter = self.config.adapter
        if not (self.config.retrain.warm_start and entry.against):
            return adapter
        current = self.series.run(entry.against)
        before = current.config()
        fits = found.has_base_of(current, self.series.history()[entry.against].inputs) and (
            (before.adapter.type, before.adapter.peft_options, before.model.new_tokens)
            == (adapter.type, adapter.peft_options, self.config.model.new_tokens)
        )
        fits = fits and before.adapter.experts == adapter.experts
        if not (fits and current.adapter.exists()) or _withdrawn(before, self.config):
            return adapter
        return adapter.model_copy(update={"init_from": str(current.adapter)})


def _withdrawn(before: Config, now: Config) -> bool:
    """Whether a setting is gone that the adapter would bring back with it."""
    saved = {"template", "system_prompt"}
    old, new = (c.task.model_dump() | c.data.model_dump(include=saved) for c in (before, now))
    return any(new.get(key) is None and value is not None for key, value in old.items())
