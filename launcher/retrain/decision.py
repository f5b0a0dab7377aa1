"""One call of `retrain`: deciding whether there is work."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Literal

from launcher import locks
from launcher.config.loading import Loaded
from launcher.config.schema import Config
from launcher.errors import InputError
from launcher.retrain import inputs, lost_rows, outcomes, snapshot
from launcher.retrain.inputs import Found
from launcher.retrain.starting import Starter
from launcher.runs.folder import RunFolder
from launcher.runs.sweep import SweepFolder
from launcher.series import promotion, recovery
from launcher.series.folder import Series
from launcher.series.history import RunEntry
from launcher.stages.status import Status, status
from launcher.stages.table import BEFORE_TRAINING

Action = Literal[
    "started", "continued", "under way", "unchanged", "too few rows", "held", "given up"
]
_LOOKS = 3
"""How often `retrain` begins again because a file was replaced under it."""


@dataclass
class RetrainDecision:
    action: Action
    run: str | None
    text: str
    warnings: list[str] = field(default_factory=list)
    lasting: list[str] = field(default_factory=list)
    """Those of them that no run will carry to the user."""


@contextmanager
def deciding(loaded: Loaded, force: bool, accept: bool = False) -> Iterator[RetrainDecision]:
    """Without Slurm, a run that was started or resumed is the block's to carry out."""
    series = Series(loaded.config.output)
    if SweepFolder(series.path).exists():
        raise InputError(
            f"{loaded.place('output')}: output: {series.path} holds a sweep, and `retrain` makes a "
            "series of runs. Choose another folder."
        )
    lock = ExitStack()
    try:
        lock.enter_context(series.decision_lock())
    except locks.Busy:
        yield RetrainDecision("under way", None, "Another retrain is at work on this series.")
        return
    with ExitStack() as held:
        with lock:
            starter = Starter(series, loaded, held)
            done = _Decider(series, loaded.config, starter, force, accept).decide()
        yield done


@dataclass
class _Decider:
    series: Series
    config: Config
    starter: Starter
    force: bool
    accept: bool

    def decide(self) -> RetrainDecision:
        recovery.mend(self.series)
        if self.series.history().hook_owed:
            promotion.run_hook(self.series, self.config.retrain.on_promote, "rolled back")
            with self.series.editing() as history:
                history.hook_owed = False
        if self.accept and self.series.history().holding:
            with self.series.editing() as history:
                for entry in history.runs:
                    entry.hold_lifted = entry.outcome == "rolled back"
        last = self._last()
        run = last and self.series.run(last.name)
        now = status(run, strict=True) if run and run.exists() else None
        if last and now:
            if now.active:
                return RetrainDecision(
                    "under way", last.name, f"{last.name} is {now.state} ({now.stage})."
                )
            outcomes.note_failure(self.series, now)
        for _ in range(_LOOKS - 1):
            with suppress(snapshot.Replaced):
                return self._look(last, now)
        return self._look(last, now)

    def _look(self, last: RunEntry | None, now: Status | None) -> RetrainDecision:
        found = inputs.find(self.config)
        recovery.follow_base(self.series, found.base.path)
        if not last:
            done = self._start(found, "it is the first run")
        elif why := "--force was given" if self.force else self.series.history().owed:
            done = self._start(found, why)
        else:
            done = self._after(last, now, found)
        done.warnings = list(dict.fromkeys(done.warnings + found.warnings))
        done.lasting = found.lasting if done.action not in ("started", "continued") else []
        return done

    def _after(self, last: RunEntry, now: Status | None, found: Found) -> RetrainDecision:
        run = self.series.run(last.name)
        if changes := inputs.changed_setup(run, last.inputs, self.config, found):
            return self._seen_before(found) or self._start(found, "; ".join(changes))
        new_data = last.inputs.data != found.inputs.data
        new_gate = last.inputs.evaluation != found.inputs.evaluation
        if now and now.state != "completed" and last.outcome != "rolled back":
            without_progress = (
                0 if new_gate or _reached(run, now) > last.reached else last.without_progress + 1
            )
            spent = without_progress > self.config.retrain.retries
            faults = [stage.fault for stage in now.stages if stage.fault]
            interrupted = not any(fault.kind in ("input", "error") for fault in faults)
            # A promoted run that failed still owes the user's hook.
            if not spent and (interrupted or not new_data or last.outcome in ("promoted", "lost")):
                return self._resume(last, now, found, without_progress)
            if not new_data:
                return RetrainDecision("given up", last.name, outcomes.given_up(self.series, last))
        elif now and not new_data and self._meets_gate_again(last, new_gate):
            return self._resume(last, now, found, 0)
        if not new_data:
            return RetrainDecision(
                "unchanged", last.name, f"Nothing has changed since {last.name}."
            )
        if seen := self._seen_before(found):
            return seen
        return self._start(found, "the data has changed", self.config.retrain.min_new_rows)

    def _meets_gate_again(self, last: RunEntry, new_gate: bool) -> bool:
        if self._excuses(last):
            with self.series.editing() as history:
                history[last.name].excused = True
            return True
        if last.outcome == "held":
            return not self.series.history().holding
        return last.outcome == "lost" or (new_gate and last.outcome == "rejected")

    def _excuses(self, last: RunEntry) -> bool:
        return self.accept and bool(last.verdict and last.verdict.fails_only_on_earlier_rows)

    def _seen_before(self, found: Found) -> RetrainDecision | None:
        """Inputs that were put back would make the current model again, or undo a rollback."""
        for entry in self.series.history().runs:
            run = self.series.run(entry.name)
            settled = entry.outcome == "rolled back" or entry.name == self.series.current()
            alike = settled and entry.inputs.data == found.inputs.data and run.exists()
            if alike and not inputs.changed_setup(run, entry.inputs, self.config, found):
                return RetrainDecision(
                    "unchanged", entry.name, f"The inputs are again those of {entry.name}."
                )
        return None

    def _last(self) -> RunEntry | None:
        """The newest run, once what a killed `retrain` left of a newer one is gone."""
        runs = self.series.history().runs
        if runs and not runs[-1].submissions and not self.series.run(runs[-1].name).exists():
            self.starter.discard(runs.pop())
        return runs[-1] if runs else None

    def _start(self, found: Found, why: str, least: int = 0) -> RetrainDecision:
        """Unless the data has lost too many rows, or gained fewer than `least`."""
        runs, current = self.series.history().runs, self.series.current()
        standing = (one for one in reversed(runs) if one.outcome not in ("rolled back", "lost"))
        known = next((one for one in standing if one.data_accepted or one.name == current), None)
        loss = known and lost_rows.too_many(self.config, found.parts, self.series.run(known.name))
        if loss and not self.accept:
            text = (
                f"{loss}, so nothing is trained. Restore them, or if that is meant, give "
                "`retrain --accept`."
            )
            return RetrainDecision("held", None, text)
        if least and not loss and (count := self._new_rows(found)) is not None and count < least:
            text = f"{count:,} rows are new, and retrain.min_new_rows is {least:,}."
            return RetrainDecision("too few rows", runs[-1].name, text)
        # Handed on, since the run that was accepted may be pruned before any is promoted.
        accepted = bool(loss or (known and known.name != current))
        excused = bool(runs) and self._excuses(runs[-1])
        name, warnings = self.starter.start(found, why, accepted, excused)
        return RetrainDecision("started", name, f"Started {name}: {why}.", warnings)

    def _resume(
        self, last: RunEntry, now: Status, found: Found, without_progress: int
    ) -> RetrainDecision:
        reached = _reached(self.series.run(last.name), now)
        try:
            warnings = self.starter.resume(last, found, reached, without_progress)
        except InputError as error:
            if last.outcome == "promoted" and last.inputs.data == found.inputs.data:
                raise
            # If the fault is not the old run's, the new one meets it too, and is refused.
            return self._start(found, f"{last.name} cannot go on ({error.problems[0]})")
        stage = "the gate" if now.state == "completed" else now.stage
        return RetrainDecision("continued", last.name, f"Resumed {last.name} at {stage}.", warnings)

    def _new_rows(self, found: Found) -> int | None:
        """Since the last run that reached the gate, by content: a window of rows counts too."""
        gated = [one for one in self.series.history().runs if one.verdict]
        if not gated or not (before := snapshot.files_of(self.series.run(gated[-1].name))):
            return None
        files = [part.file for part in found.parts if part.file.side == "train"]
        before = [file for file in before if file.side != "corpus"]
        unchanged = {file.fingerprint for file in files} & {file.fingerprint for file in before}
        changed = ([f for f in own if f.fingerprint not in unchanged] for own in (files, before))
        now, then = (snapshot.distinct_rows(self.config, own) for own in changed)
        return len(now - then)


def _reached(run: RunFolder, now: Status) -> tuple[int, int]:
    stages = sum(
        stage.state == "completed" and stage.name not in BEFORE_TRAINING for stage in now.stages
    )
    return stages, run.saved_step()
