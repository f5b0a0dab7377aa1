"""One call of `retrain`: finding out whether there is work, and starting it."""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Literal

from filelock import Timeout

from launcher.checks.disk import require_writable
from launcher.config.loading import Loaded
from launcher.config.merge import Merge
from launcher.config.schema import Adapter, Config
from launcher.config.series import Evaluate
from launcher.errors import InputError
from launcher.evaluation import needs
from launcher.runs.folder import RunFolder
from launcher.runs.plan import PinnedFile
from launcher.runs.records import StageRecord
from launcher.runs.status import Status, status
from launcher.series import inputs, outcomes, pruning, snapshot
from launcher.series.folder import Entry, Series
from launcher.series.inputs import Found
from launcher.stages import claim, requests, submission

Action = Literal["started", "continued", "under way", "unchanged", "too few rows", "given up"]


@dataclass
class Tick:
    action: Action
    run: str | None
    text: str
    warnings: list[str] = field(default_factory=list)


def for_series(loaded: Loaded) -> Loaded:
    """The config with all stages switched on, or why it cannot make a series."""
    config, series = loaded.config, Series(loaded.config.output)
    evaluate = config.evaluate or Evaluate()
    problems = {}
    if RunFolder(config.output).exists():
        problems["output"] = "holds a single run. A series needs a folder of its own."
    if series.link.exists() and not (series.link.is_symlink() and series.exists()):
        problems["output"] = f"{series.link} is not the launcher's link. Move it away."
    if not (needs.has_held_out_rows(config) or evaluate.command):
        problems["data"] = "the gate needs held-out rows. Give data.eval or data.eval_size."
    elif not needs.has_held_out_rows(config) and config.retrain.gate.metric == "loss":
        problems["retrain.gate.metric"] = "without held-out rows, name one of evaluate.command's."
    for source in (*config.data.sources("train"), *config.data.sources("eval")):
        root, recursive, _ = source.path.partition("/**")
        if config.output.is_relative_to(root if recursive else source.path):
            problems["output"] = f"lies inside {source.path}, so runs would count as new data."
    if problems:
        raise InputError(*(f"{loaded.place(key)}: {key}: {text}" for key, text in problems.items()))
    require_writable(config.output)
    merge = config.merge if "merge" in config.model_fields_set or config.full else Merge()
    return replace(loaded, config=config.model_copy(update={"evaluate": evaluate, "merge": merge}))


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
            done = _Ticker(series, loaded, held).decide(force)
        finally:
            lock.release()
        yield done


@dataclass
class _Ticker:
    series: Series
    loaded: Loaded
    held: ExitStack

    @property
    def config(self) -> Config:
        return self.loaded.config

    def decide(self, force: bool) -> Tick:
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
            self._discard(runs.pop())
        return runs[-1] if runs else None

    def _start(self, found: Found, why: str) -> Tick:
        with self.series.editing() as history:
            earlier = self._files(history.runs[-1]) if history.runs else []
            number = history.runs[-1].number if history.runs else 0
            names = (f"run-{n:04}" for n in itertools.count(number + 1))
            name = next(name for name in names if not (self.series.path / name).exists())
            entry = Entry(name=name, why=why, inputs=found.inputs, against=self.series.current())
            history.runs.append(entry)
        run, taken = self.series.run(name), None
        try:
            taken = snapshot.take(run, self.config.data, found.parts, earlier)
            # What was copied counts, should a file have been replaced since it was hashed.
            contents = [file.fingerprint for file in taken.files]
            entry.inputs.data = snapshot.fingerprint(taken.files, contents)
            data = taken.data.model_copy(update={"eval_size": self._lasting_split(taken.files)})
            own = {"output": run.path, "data": data, "adapter": self._warmed(entry)}
            warnings = self._submit(self.config.model_copy(update=own))
        except BaseException as error:
            if not run.exists():
                self._discard(entry)
            if taken and isinstance(error, InputError):
                raise InputError(*map(taken.in_users_terms, error.problems)) from None
            raise
        with self.series.editing() as history:
            history[name].inputs, history[name].submissions = entry.inputs, 1
        pruning.prune(self.series, self.config.retrain.keep)
        warnings = [taken.in_users_terms(warning) for warning in warnings]
        return Tick("started", name, f"Started {name}: {why}.", warnings)

    def _continue(self, last: Entry, now: Status, found: Found, in_vain: int) -> Tick:
        """On its own snapshot, but with today's resources, secrets and gate."""
        run = self.series.run(last.name)
        stored, reached = run.config(), _reached(run, now)
        with self.series.editing() as history:
            entry = history[last.name]
            if entry.outcome == "rejected":
                run.write("promote", StageRecord())
                entry.outcome = entry.verdict = entry.told = None
        own = {"output": run.path, "data": stored.data, "adapter": stored.adapter}
        warnings = self._submit(self.config.model_copy(update=own))
        with self.series.editing() as history:
            entry = history[last.name]
            entry.inputs.judging = found.inputs.judging
            entry.in_vain, entry.reached = in_vain, reached
            entry.submissions += 1
        stage = "evaluate" if now.state == "completed" else now.stage
        return Tick("continued", last.name, f"Continued {last.name} at {stage}.", warnings)

    def _submit(self, config: Config) -> list[str]:
        loaded = replace(self.loaded, config=config)
        report = claim.checked(loaded, restart=False)
        if config.slurm:
            wanted = submission.job_requests(config, report, requests.stages(config, report.plan))
            submission.queue(loaded, report, wanted, restart=False)
        else:
            self.held.enter_context(submission.taken_on(loaded, report, False, None, {}))
        return report.warnings

    def _discard(self, entry: Entry) -> None:
        pruning.delete(self.series.run(entry.name))
        with self.series.editing() as history:
            history.runs = [other for other in history.runs if other.name != entry.name]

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

    def _warmed(self, entry: Entry) -> Adapter:
        adapter = self.config.adapter
        if not (self.config.retrain.warm_start and entry.against):
            return adapter
        current = self.series.run(entry.against)
        before = current.config()
        fits = self.series.history()[entry.against].inputs.base == entry.inputs.base and (
            (before.adapter.type, before.adapter.peft_options, before.model.new_tokens)
            == (adapter.type, adapter.peft_options, self.config.model.new_tokens)
        )
        if not (fits and current.adapter.exists()):
            return adapter
        return adapter.model_copy(update={"init_from": str(current.adapter)})

    def _new_rows(self, found: Found) -> int | None:
        """Since the last run that reached the gate, by content: a window of rows counts too."""
        judged = [one for one in self.series.history().runs if one.verdict]
        if not judged or not (before := self._files(judged[-1])):
            return None
        files = [part.file for part in found.parts if part.file.side == "train"]
        unchanged = {file.fingerprint for file in files} & {file.fingerprint for file in before}
        sides = ([f for f in side if f.fingerprint not in unchanged] for side in (files, before))
        now, then = (set(snapshot.row_hashes(self.config, side)) for side in sides)
        return len(now - then)

    def _files(self, entry: Entry) -> list[PinnedFile]:
        run = self.series.run(entry.name)
        return [f for f in run.plan().data.files if f.path.exists()] if run.exists() else []


def _reached(run: RunFolder, now: Status) -> tuple[int, int]:
    stages = sum(stage.state == "completed" and stage.name != "prepare" for stage in now.stages)
    return stages, run.saved_step()
