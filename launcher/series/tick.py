"""One call of `retrain`: deciding whether there is work."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Literal

from filelock import Timeout

from launcher.config.loading import Loaded
from launcher.config.schema import Config
from launcher.runs.folder import RunFolder
from launcher.runs.status import Status, status
from launcher.series import inputs, outcomes, snapshot
from launcher.series.folder import Entry, Series
from launcher.series.inputs import Found
from launcher.series.starting import Starter

Action = Literal["started", "continued", "under way", "unchanged", "too few rows", "given up"]


@dataclass
class Tick:
    action: Action
    run: str | None
    text: str
    warnings: list[str] = field(default_factory=list)


@contextmanager
def tick(loaded: Loaded, force: bool) -> Iterator[Tick]:
    """Without Slurm, a run that was started or continued is the block's to carry out."""
    series = Series(loaded.config.output)
    lock = series.ticking()
    try:
        lock.acquire(timeout=0)
    except Timeout:
        yield Tick("under way", None, "Another retrain is at work on this series.")
        return
    with ExitStack() as held:
        try:
            done = _Ticker(series, loaded.config, Starter(series, loaded, held)).decide(force)
        finally:
            lock.release()
        yield done


@dataclass
class _Ticker:
    series: Series
    config: Config
    starter: Starter

    def decide(self, force: bool) -> Tick:
        self.series.keep_history_twice()
        last = self._last()
        run = last and self.series.run(last.name)
        now = status(run, strict=True) if run and run.exists() else None
        if last and now:
            if now.active:
                return Tick("under way", last.name, f"{last.name} is {now.state} ({now.stage}).")
            outcomes.note_failure(self.series, now)
        found = inputs.find(self.config)
        if last and not force:
            done = self._after(last, now, found)
        else:
            done = self._start(found, "--force was given" if last else "it is the first run")
        done.warnings += found.warnings
        return done

    def _after(self, last: Entry, now: Status | None, found: Found) -> Tick:
        run = self.series.run(last.name)
        if changes := inputs.changed_setup(run, last.inputs, self.config, found.inputs):
            return self._seen_before(found) or self._start(found, "; ".join(changes))
        new_data = last.inputs.data != found.inputs.data
        new_gate = last.inputs.judging != found.inputs.judging
        if now and now.state != "completed" and last.outcome != "rolled back":
            in_vain = 0 if new_gate or _reached(run, now) > last.reached else last.in_vain + 1
            spent = in_vain > self.config.retrain.retries
            faults = [stage.fault for stage in now.stages if stage.fault]
            interrupted = not any(fault.kind in ("input", "error") for fault in faults)
            # A promoted run that failed still owes the user's hook.
            if not spent and (interrupted or not new_data or last.outcome == "promoted"):
                return self._continue(last, now, found, in_vain)
            if not new_data:
                return Tick("given up", last.name, outcomes.given_up(self.series, last))
        elif now and new_gate and not new_data and last.outcome == "rejected":
            return self._continue(last, now, found, 0)
        if not new_data:
            return Tick("unchanged", last.name, f"Nothing has changed since {last.name}.")
        if seen := self._seen_before(found):
            return seen
        least = self.config.retrain.min_new_rows
        if least and (count := self._new_rows(found)) is not None and count < least:
            text = f"{count:,} rows are new, and retrain.min_new_rows is {least:,}."
            return Tick("too few rows", last.name, text)
        return self._start(found, "the data has changed")

    def _seen_before(self, found: Found) -> Tick | None:
        """Inputs that were put back would make the current model again, or undo a rollback."""
        for entry in self.series.history().runs:
            run = self.series.run(entry.name)
            settled = entry.outcome == "rolled back" or entry.name == self.series.current()
            alike = settled and entry.inputs.data == found.inputs.data and run.exists()
            if alike and not inputs.changed_setup(run, entry.inputs, self.config, found.inputs):
                return Tick("unchanged", entry.name, f"The inputs are again those of {entry.name}.")
        return None

    def _last(self) -> Entry | None:
        """The newest run, once what a killed tick left of a newer one is gone."""
        runs = self.series.history().runs
        if runs and not runs[-1].submissions and not self.series.run(runs[-1].name).exists():
            self.starter.discard(runs.pop())
        return runs[-1] if runs else None

    def _start(self, found: Found, why: str) -> Tick:
        name, warnings = self.starter.start(found, why)
        return Tick("started", name, f"Started {name}: {why}.", warnings)

    def _continue(self, last: Entry, now: Status, found: Found, in_vain: int) -> Tick:
        reached = _reached(self.series.run(last.name), now)
        warnings = self.starter.resume(last, found, reached, in_vain)
        stage = "evaluate" if now.state == "completed" else now.stage
        return Tick("continued", last.name, f"Continued {last.name} at {stage}.", warnings)

    def _new_rows(self, found: Found) -> int | None:
        """Since the last run that reached the gate, by content: a window of rows counts too."""
        judged = [one for one in self.series.history().runs if one.verdict]
        if not judged or not (before := snapshot.files_of(self.series.run(judged[-1].name))):
            return None
        files = [part.file for part in found.parts if part.file.side == "train"]
        unchanged = {file.fingerprint for file in files} & {file.fingerprint for file in before}
        sides = ([f for f in side if f.fingerprint not in unchanged] for side in (files, before))
        now, then = (snapshot.distinct_rows(self.config, side) for side in sides)
        return len(now - then)


def _reached(run: RunFolder, now: Status) -> tuple[int, int]:
    stages = sum(stage.state == "completed" and stage.name != "prepare" for stage in now.stages)
    return stages, run.saved_step()
