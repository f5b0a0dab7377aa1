"""Runs in one table, best first, as data."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, get_args

from pydantic import BaseModel

from launcher.config.federated import directions
from launcher.config.series import HIGHER_IS_BETTER
from launcher.errors import InputError, did_you_mean
from launcher.experiments import comparable, settings
from launcher.experiments.federations import Federation, OverSeeds, federations
from launcher.experiments.summary import LOSS, Outcome, RunSummary
from launcher.runs.records import State


class ComparedRun(BaseModel):
    path: str
    rank: int | None = None
    """From 1 within its group. Only a finished run with the metric has one."""
    group: int | None = None
    """From 1. The runs of a group were scored alike. None if it holds out no rows."""
    outcome: Outcome
    state: State | None
    """As `status` gives it, which also covers the stages after training."""
    note: str | None
    settings: dict[str, Any]
    """Those that differ among the runs, by dotted key."""
    eval_loss: float | None
    metrics: dict[str, float]
    """The result's held-out figures, and without a result the newest."""
    eval_step: int | None
    result_step: int | None
    step: int
    steps: int | None
    gpu_hours: float


class SeedGroup(BaseModel):
    """Runs that differ only in `train.seed`."""

    group: int
    settings: dict[str, Any]
    paths: list[str]
    """Of the finished runs, which the figures are taken over."""
    unfinished: int
    mean: dict[str, float]
    std: dict[str, float]
    """The sample standard deviation. Empty for one run."""


class Leaderboard(BaseModel):
    """What `compare --json` prints."""

    metric: str
    higher_is_better: bool
    runs: list[ComparedRun]
    """The ranked runs, group by group, and then the others."""
    seeds: list[SeedGroup]
    """Best first. Empty unless some setting was run with several seeds."""
    federations: list[Federation] = []
    """The federated runs by round and by client, in the order of `runs`."""
    gpu_hours: float
    warnings: list[str]

    @property
    def keys(self) -> list[str]:
        """The settings that differ."""
        return list(dict.fromkeys(key for run in self.runs for key in run.settings))


def compare(summaries: Sequence[RunSummary], metric: str = LOSS) -> Leaderboard:
    """`metric` is a held-out figure's name, which may end in `:max` or `:min`."""
    name, higher = _direction(summaries, metric)
    sign = -1 if higher else 1
    groups = comparable.groups(summaries, name)
    numbers = {one.run: n for n, group in enumerate(groups, 1) for one in group.members}
    runs = [
        _compared(one, own, numbers.get(one.run))
        for one, own in zip(summaries, settings.differing(summaries), strict=True)
    ]

    def score(run: ComparedRun) -> float:
        return sign * run.metrics[name] if name in run.metrics else math.inf

    def is_ranked(run: ComparedRun) -> bool:
        return run.outcome == "finished" and bool(run.group) and score(run) < math.inf

    def order(run: ComparedRun) -> tuple[float, ...]:
        if is_ranked(run):
            return -1, run.group or 0, score(run)
        # Figures from different steps say little, so those that came further are first.
        place = get_args(Outcome).index(run.outcome)
        return place, run.group or math.inf, -(run.eval_step or 0), score(run)

    runs.sort(key=order)
    counts: dict[int | None, int] = defaultdict(int)
    for run in filter(is_ranked, runs):
        run.rank = counts[run.group] = counts[run.group] + 1
    warnings = [
        f"Group {number} is ranked by itself, because it differs from group 1 in: "
        f"{'; '.join(group.differences(groups[0]))}."
        for number, group in enumerate(groups[1:], 2)
    ]
    if unranked := sum(run.outcome == "finished" and not run.rank for run in runs):
        advice = " Set data.eval or data.eval_size to measure it." * (name == LOSS)
        warnings.append(f"Finished runs without {name}, which have no rank: {unranked}.{advice}")
    by_path = {str(one.run.path): one for one in summaries}
    return Leaderboard(
        metric=name,
        higher_is_better=higher,
        runs=runs,
        seeds=sorted(_seeds(runs), key=lambda one: (one.group, sign * one.mean[name])),
        federations=federations([(by_path[run.path], run.settings) for run in runs]),
        gpu_hours=math.fsum(run.gpu_hours for run in runs),
        warnings=warnings,
    )


def _compared(summary: RunSummary, own: dict[str, Any], group: int | None) -> ComparedRun:
    now, outcome, note = summary.status, summary.outcome, summary.note
    if now and not (summary.config and summary.plan):
        outcome, note = "damaged", "its stored config or plan cannot be read"
    # JSON has no NaN.
    metrics = {name: value for name, value in summary.metrics.items() if math.isfinite(value)}
    return ComparedRun(
        path=str(summary.run.path),
        group=group,
        outcome=outcome,
        state=now.state if now else None,
        note=note,
        settings=own,
        eval_loss=metrics.get(LOSS),
        metrics=metrics,
        eval_step=summary.eval_step,
        result_step=now.result_step if now else None,
        step=now.step if now else 0,
        steps=now.steps if now else None,
        gpu_hours=summary.gpu_hours,
    )


def _direction(summaries: Sequence[RunSummary], metric: str) -> tuple[str, bool]:
    """The figure's name as in metrics.jsonl, and whether higher is better."""
    name, colon, way = metric.rpartition(":")
    if not (colon and way in ("max", "min")):
        name, way = metric, ""
    name = f"eval_{name.removeprefix('eval_')}"
    own = HIGHER_IS_BETTER | directions(HIGHER_IS_BETTER)
    known = {f"eval_{key}": higher for key, higher in own.items()}
    names = sorted({key for one in summaries for key in one.metrics})
    if names and name not in (LOSS, *names):
        raise InputError(
            f"--metric: no run has {name}.{did_you_mean(name, names)} They have {', '.join(names)}."
        )
    if not way and name not in known:
        raise InputError(
            f"--metric: {name} is not one of the launcher's own. Write {name}:max if higher is "
            f"better, or else {name}:min."
        )
    return name, way == "max" if way else known[name]


def _seeds(runs: list[ComparedRun]) -> list[SeedGroup]:
    def others(run: ComparedRun) -> dict[str, Any]:
        return {key: value for key, value in run.settings.items() if key != settings.SEED}

    alike = defaultdict(list)
    for run in runs:
        alike[run.group, settings.digest(others(run))].append(run)
    if all(len({run.settings.get(settings.SEED) for run in own}) == 1 for own in alike.values()):
        return []
    found = []
    for (group, _), own in alike.items():
        # A copy of a run is no second sample.
        ranked = list({run.settings.get(settings.SEED): run for run in own if run.rank}.values())
        if not (group and ranked):
            continue
        found.append(
            SeedGroup(
                group=group,
                settings=others(own[0]),
                paths=[run.path for run in ranked],
                unfinished=sum(not run.rank for run in own),
                **dict(OverSeeds.of([run.metrics for run in ranked])),
            )
        )
    return found
