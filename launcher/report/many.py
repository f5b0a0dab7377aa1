"""Gathering several runs, or a sweep's trials, into one page."""

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

from launcher.errors import InputError
from launcher.experiments import table
from launcher.experiments.comparison import LOSS, ComparedRun, Leaderboard
from launcher.experiments.settings import SEED, digest
from launcher.report import rounds
from launcher.report.charts import Chart, Points, finite
from launcher.report.effects import EffectPoint, effect, in_words
from launcher.report.overlays import COLOURS, GREY, OverlaidCurve, overlay
from launcher.report.templates import template
from launcher.runs import metrics, pausing
from launcher.runs.folder import RunFolder
from launcher.runs.sweep import SweepFolder, SweepRecord, Trial
from launcher.sweeps.decision import decide
from launcher.version import __version__

_MOST_KEYS = 8
"""Unrelated runs may differ in dozens, each of which would get a chart."""


@dataclass
class RunRow:
    number: int
    run: ComparedRun
    name: str
    settings: dict[str, Any]
    trial: Trial | None
    fate: str
    colour: str = GREY

    @cached_property
    def lines(self) -> list[metrics.Line]:
        """With the evaluations at a sweep's rungs, which metrics.jsonl does not hold."""
        run = RunFolder(Path(self.run.path))
        try:
            lines, at_rungs = metrics.read(run.metrics), pausing.evaluations(run)
        except (InputError, OSError):  # The table says what is wrong with it.
            return []
        known = {line["step"] for line in lines if LOSS in line}
        lines += [{"step": step, **one} for step, one in at_rungs.items() if step not in known]
        return sorted(lines, key=lambda line: line["step"])

    @property
    def setting(self) -> str:
        """The same for runs that differ only in their seed."""
        return digest({key: value for key, value in self.settings.items() if key != SEED})


def render(comparison: Leaderboard, sweep: SweepFolder | None) -> tuple[str, list[Chart]]:
    """The page, and its charts."""
    record = sweep.record() if sweep else None
    home = Path(os.path.commonpath([Path(run.path).parent for run in comparison.runs]))
    rows = _rows(comparison, home, sweep)
    keys = record.keys if record else comparison.keys
    linked = sweep.winner() if sweep else None
    winner = next((row for row in rows if linked and row.name == linked.path.name), None)
    ranked = [row for row in rows if row.run.rank]
    legend, colours = _coloured(rows), {row.run.path: row.colour for row in rows}
    named = zip(table.labels(comparison), comparison.federations, strict=True)
    charts = {
        "effects": list(_effects(rows, keys, comparison.metric)),
        "rungs": list(_rungs(rows, record, comparison.metric)) if record else [],
        "rounds": list(rounds.overlays([(n, colours[one.paths[0]], one) for n, one in named])),
        "curves": list(_curves(rows, "train.batch_size" in comparison.keys)),
    }
    page = template("many.html").render(
        name=sweep.path.name if sweep else f"{len(rows)} runs in {home.name or home}",
        comparison=comparison,
        metric=comparison.metric.removeprefix("eval_"),
        rows=rows,
        runs=table.of_runs(comparison),
        seeds=table.of_seeds(comparison),
        groups=len({row.run.group for row in rows if row.run.group}),
        # With seeds, the sweep's winner has the best mean, and need not be the best single run.
        best=winner if winner in ranked else next(iter(ranked), None),
        winner=winner,
        warnings=[*filter(None, [record and record.unranked]), *comparison.warnings],
        legend=legend,
        by_round=table.of_rounds(comparison, 21),
        by_client=table.of_clients(comparison),
        version=__version__,
        written=time.time(),
        **charts,
    )
    return page, [chart for own in charts.values() for chart in own]


def _rows(comparison: Leaderboard, home: Path, sweep: SweepFolder | None) -> list[RunRow]:
    trials = {trial.name: trial for trial in sweep.record().trials} if sweep else {}
    standings = decide(sweep).standings if sweep else []
    beaten = {name for one in standings if one.fate == "stopped" for name in one.trials}
    rows = []
    for number, run in enumerate(comparison.runs):
        name = os.path.relpath(run.path, home)
        trial = trials.get(name)
        fate = "stopped" if run.outcome == "paused" and name in beaten else run.outcome
        # The config has a number where YAML left 1e-4 as text.
        own = (
            {k: run.settings.get(k, v) for k, v in trial.values.items()} if trial else run.settings
        )
        rows.append(RunRow(number, run, name, own, trial, fate))
    return rows


def _coloured(rows: list[RunRow]) -> list[tuple[str, str]]:
    """Give the best settings their colours, and return the legend."""
    alike: dict[str, list[RunRow]] = {}
    for row in rows:
        alike.setdefault(row.setting if row.settings else row.name, []).append(row)
    legend = []
    for colour, own in zip(COLOURS, alike.values(), strict=False):
        for row in own:
            row.colour = colour
        label = own[0].trial.setting if own[0].trial and len(own) > 1 else own[0].name
        legend.append((colour, label + f" ({len(own)} runs)" * (len(own) > 1)))
    if others := sum(row.colour == GREY for row in rows):
        legend.append((GREY, f"{others} more"))
    return legend


def _effects(rows: list[RunRow], keys: list[str], metric: str) -> Iterator[Chart]:
    groups = sorted({row.run.group for row in rows if row.run.rank and row.run.group})
    for group in groups:
        points = [
            EffectPoint(
                row.settings,
                row.run.metrics[metric] if row.run.rank else None,
                row.fate,
                row.colour,
            )
            for row in rows
            if row.run.group == group
        ]
        title = f"Held-out {metric[5:]} of the result" + f" in group {group}" * (len(groups) > 1)
        yield from _by_key(title, keys, points)


def _rungs(rows: list[RunRow], record: SweepRecord, metric: str) -> Iterator[Chart]:
    """At a rung, the trials that were stopped there can be compared with those that went on."""
    for rung, share in enumerate(record.rungs):
        points = []
        for row in rows:
            if not row.trial:  # Its values were taken out of the sweep.
                continue
            step = row.trial.step_at(rung)
            found = (line.get(metric) for line in row.lines if line["step"] == step)
            points.append(
                EffectPoint(row.settings, next(filter(finite, found), None), row.fate, row.colour)
            )
        if any(point.value is not None for point in points):
            title = f"Held-out {metric[5:]} at rung {rung + 1} ({share:.0%} of the steps)"
            yield from _by_key(title, record.keys, points)


def _by_key(title: str, keys: list[str], points: list[EffectPoint]) -> Iterator[Chart]:
    varied = [
        key
        for key in keys
        if key != SEED and len({in_words(point.settings.get(key)) for point in points}) > 1
    ]
    for key in varied[:_MOST_KEYS]:
        yield effect(f"{title}, by {key.rpartition('.')[2]}", key, points)


def _curves(rows: list[RunRow], by_tokens: bool) -> Iterator[Chart]:
    """With other batch sizes, a step is not the same amount of training."""
    federated = all("round" in line for row in rows for line in row.lines)
    names = (name for row in rows for line in row.lines for name in metrics.held_out(line))
    wanted = (
        {}
        if federated
        else {name: rounds.title_of(name) for name in filter(rounds.is_curve, names)}
    )
    wanted |= {"loss": "Training loss", "learning_rate": "Learning rate"}
    unit = "round" if federated else "tokens" if by_tokens else "step"
    places = [_tokens_by_step(row) if by_tokens else None for row in rows]
    for key, title in wanted.items():
        curves = []
        for row, tokens in zip(rows, places, strict=True):
            points: Points
            points = [(line["step"], line[key]) for line in row.lines if finite(line.get(key))]
            if federated:
                points = rounds.by_round(row.lines, key)
            elif tokens:
                points = [(tokens[int(step)], value) for step, value in points if step in tokens]
            if points:
                curves.append(OverlaidCurve(row.number, row.name, row.colour, row.fate, points))
        if curves:
            yield overlay(title, unit, curves, key == "learning_rate")


def _tokens_by_step(row: RunRow) -> dict[int, int]:
    steps = {0: 0} | {line["step"]: line["tokens"] for line in row.lines if "tokens" in line}
    return dict(zip(steps, accumulate(steps.values()), strict=True))
