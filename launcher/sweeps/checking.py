"""Checking every trial of a sweep, and what only shows between them. Nothing is written."""

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from launcher import forked
from launcher.config.fields import format_size
from launcher.errors import InputError
from launcher.runs import stored
from launcher.runs.plan import Plan
from launcher.runs.sweep import SweepRecord, Trial
from launcher.stages import claim
from launcher.sweeps import claiming, rounds
from launcher.sweeps.loading import LoadedSweep, LoadedTrial, by_trial, stop_if_any

if TYPE_CHECKING:
    from launcher.checks.report import CheckReport


@dataclass(frozen=True)
class SweepReport:
    record: SweepRecord
    reports: list["CheckReport"]
    """In the order of the record's trials."""

    @property
    def full_steps(self) -> int:
        return sum(trial.steps for trial in self.record.trials)

    @property
    def steps(self) -> int:
        """Of a fresh sweep in which the longest trials go on, and none fails."""
        total, sizes = 0, rounds.sizes(self.record)
        marks = [[0, *one.rungs[: len(sizes) - 1], one.steps] for one in self.record.trials]
        for rung, size in enumerate(sizes):
            total += sum(sorted(one[rung + 1] - one[rung] for one in marks)[-size:])
        return total


def check(sweep: LoadedSweep, restart: bool) -> SweepReport:
    claiming.refuse_conflicts(sweep, None, restart)
    work = partial(_check, sweep, restart)
    # This process may stay until the sweep ends, and torch with transformers takes 350 MiB.
    report = work() if "torch" in sys.modules else forked.call(work, "checking the sweep")
    claiming.refuse_conflicts(sweep, report, restart)
    return report


def _check(sweep: LoadedSweep, restart: bool) -> SweepReport:
    from launcher.checks.plan import Request, check_all
    from launcher.sweeps import ranking

    ranking.refuse_settings(sweep)
    plans = [claim.earlier_plan(trial.run, restart) for trial in sweep.trials]
    requests = [
        Request(trial.loaded.config, earlier=plan or _of_a_sibling(trial, plans))
        for trial, plan in zip(sweep.trials, plans, strict=True)
    ]
    outcomes = check_all(requests, [trial.loaded.place for trial in sweep.trials])
    named = dict(zip((trial.name for trial in sweep.trials), outcomes, strict=True))
    refused = {name: one.problems for name, one in named.items() if isinstance(one, InputError)}
    stop_if_any(refused, len(named))
    reports = {name: one for name, one in named.items() if not isinstance(one, InputError)}

    record = _record(sweep, list(reports.values()), restart)
    record.warnings += by_trial({name: one.warnings for name, one in reports.items()}, len(named))
    ranking.choose(sweep, list(reports.values()), record)
    record.warnings += _scale_warnings(sweep, list(reports.values()))
    record.warnings += _unused_stages(sweep, record)
    _require_room(sweep, list(reports.values()), restart)
    return SweepReport(record, list(reports.values()))


def _of_a_sibling(trial: LoadedTrial, plans: list[Plan | None]) -> Plan | None:
    """A trial that is added later gets the hub commits that the others have."""
    known = list(filter(None, plans))
    alike = (plan for plan in known if plan.model.name == trial.loaded.config.model.name)
    return next(alike, known[0] if known else None)


def _record(sweep: LoadedSweep, reports: list["CheckReport"], restart: bool) -> SweepRecord:
    from launcher.data.batches import total_steps

    before = None if restart else stored.read(sweep.folder.record_file, SweepRecord)
    record = SweepRecord(keys=sweep.keys, trials=[], examples=before.examples if before else {})
    if halving := sweep.swept.settings.halving:
        record.rungs, record.factor = halving.rungs, halving.factor
    for trial, report in zip(sweep.trials, reports, strict=True):
        train = trial.loaded.config.train
        # An estimate that has become a count must not move the rungs.
        examples = record.examples.setdefault(report.plan.data.cache.name, report.data.examples)
        steps = total_steps(train, examples)
        # With a warm-up, the rate of step 1 is zero, and all trials would tie there.
        least = 2 if train.warmup_steps or train.warmup_ratio else 1
        rungs = [min(max(math.floor(one * steps + 1e-9), least), steps) for one in record.rungs]
        values = {key: node.plain() for key, node in trial.point.values.items()}
        record.trials.append(
            Trial(
                name=trial.name,
                values=values,
                setting=trial.point.setting,
                steps=report.steps,
                rungs=rungs,
            )
        )
    return record


def _scale_warnings(sweep: LoadedSweep, reports: list["CheckReport"]) -> Iterator[str]:
    if "adapter.r" not in sweep.keys or "adapter.lora_alpha" in sweep.keys:
        return
    loras = (report.lora for report in reports)
    scales = {one.r: one.scale for one in loras if one and not one.use_rslora}
    if len(scales) > 1:
        low, high = min(scales), max(scales)
        yield (
            f"{sweep.trials[0].loaded.place('adapter.r')}: adapter.r: lora_alpha stays the same, "
            f"so LoRA's scale changes with the rank, from {scales[low]:.3g} at rank {low} to "
            f"{scales[high]:.3g} at rank {high}. To keep one scale, pair adapter.r with "
            "adapter.lora_alpha under sweep.together."
        )


def _unused_stages(sweep: LoadedSweep, record: SweepRecord) -> Iterator[str]:
    first = sweep.trials[0].loaded
    config = first.config
    stages = {"merge": config.merges, "evaluate": config.evaluate, "export": config.export}
    for stage, wanted in stages.items():
        if wanted and not record.metric:
            yield (
                f"{first.place(stage)}: {stage}: is for the winner, and this sweep picks none. "
                f"Give `launcher {stage}` for the trial that you choose."
            )


def _require_room(sweep: LoadedSweep, reports: list["CheckReport"], restart: bool) -> None:
    """Each trial's own check has counted one merged model."""
    from launcher.checks import disk
    from launcher.checks.plan import output_size

    sizes = [
        output_size(
            trial.loaded.config.model_copy(update={"merge": None, "export": []}),
            one.plan,
            one.topology,
        )
        for trial, one in zip(sweep.trials, reports, strict=True)
        if restart or not trial.run.saved_step()
    ]
    try:
        disk.require_room(sweep.folder.path, sum(sizes))
    except InputError as error:
        each = f"That is for {len(sizes)} trials of up to {format_size(max(sizes, default=0))}."
        raise InputError(f"{sweep.swept.place('output')}: {error} {each}") from None
