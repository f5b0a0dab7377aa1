"""Which trials are to run next, or which has won. It follows from the trials' scores alone.

Every decision replays the sweep from its first rung, and looks at a trial only as far as the replay
takes it. So the outcome depends neither on who finished first, nor on what an earlier and smaller
grid has run.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from statistics import fmean, stdev
from typing import Literal

from launcher.runs.sweep import SweepFolder, SweepRecord, Trial
from launcher.sweeps import scores
from launcher.sweeps.scores import Score


@dataclass(frozen=True)
class Due:
    name: str
    step: int | None
    """Where it is to pause. None is its end."""


@dataclass(frozen=True)
class Standing:
    """How far a setting has come."""

    setting: str
    trials: list[str]
    """One for each seed."""
    fate: Literal["due", "waiting", "stopped", "finished", "failed"]
    """`waiting` is at a rung for the others, and `stopped` has lost there."""
    rung: int
    """Where that is, from 0. The end is the rung after the last."""
    mean: float | None = None
    spread: float | None = None
    """The standard deviation over the seeds, if there are several."""


@dataclass(frozen=True)
class RungDecision:
    rung: int
    """The one that the due trials run to, from 0. The end is the rung after the last."""
    due: list[Due] = field(default_factory=list)
    """They may be running already. If there are none, the sweep is decided."""
    winner: str | None = None
    standings: list[Standing] = field(default_factory=list)
    """The best first."""

    @property
    def failed(self) -> bool:
        return all(standing.fate == "failed" for standing in self.standings)


Scorer = Callable[[str, int], Score]
"""A trial's score at a rung."""


def decide(sweep: SweepFolder, record: SweepRecord | None = None) -> RungDecision:
    """It writes nothing, and does not ask Slurm. `record` is one that is not stored yet."""
    record = record or sweep.record()
    trials = {trial.name: trial for trial in record.trials}

    @cache
    def score(name: str, rung: int) -> Score:
        trial = trials[name]
        return scores.at(sweep, trial, trial.step_at(rung), record.metric)

    return replay(record, score)


def replay(record: SweepRecord, score: Scorer) -> RungDecision:
    settings: dict[str, list[Trial]] = {}
    for trial in record.trials:
        settings.setdefault(trial.setting, []).append(trial)
    sign = -1 if record.higher_is_better else 1

    def order(one: Standing) -> tuple[bool, int, float, str]:
        value = math.inf if one.mean is None else sign * one.mean
        return one.fate == "failed", -one.rung, value, one.setting

    standings: dict[str, Standing] = {}
    entrants, rung, end = list(settings), 0, len(record.rungs)
    struck: set[str] = set()
    while entrants:
        if len(entrants) == 1:  # It need not pause, and is measured at the rungs all the same.
            rung = end
        here = sorted((_standing(settings[name], rung, score) for name in entrants), key=order)
        standings |= {one.setting: one for one in here}
        alive = [one for one in here if one.fate != "failed"]
        if waited_for := [one for one in alive if one.fate == "due"]:
            trials = (trial for one in waited_for for trial in settings[one.setting])
            due = [Due(t.name, t.step_at(rung)) for t in trials if score(t.name, rung) == "due"]
            return RungDecision(rung, due, None, sorted(standings.values(), key=order))
        if not alive:  # Those that they had beaten get their turn.
            struck.update(entrants)
            entrants, rung = [name for name in settings if name not in struck], 0
        elif rung < end:
            # One that was never scored here has passed the rung before the sweep had it.
            scored = [one for one in alive if one.mean is not None]
            beaten = scored[math.ceil(len(entrants) / record.factor) :]
            standings |= {one.setting: _as(one, "stopped") for one in beaten}
            entrants, rung = [one.setting for one in alive if one not in beaten], rung + 1
        else:
            standings |= {one.setting: _as(one, "finished") for one in alive}
            winner = None
            if alive[0].mean is not None:
                winner = min(alive[0].trials, key=lambda n: (sign * float(score(n, end)), n))
            return RungDecision(end, [], winner, sorted(standings.values(), key=order))
    return RungDecision(end, [], None, sorted(standings.values(), key=order))


def _standing(trials: list[Trial], rung: int, score: Scorer) -> Standing:
    """A setting has failed if one of its seeds has, for it has no mean."""
    setting, names = trials[0].setting, [trial.name for trial in trials]
    found = [score(name, rung) for name in names]
    if "due" in found:
        return Standing(setting, names, "due", rung)
    if "failed" in found:
        return Standing(setting, names, "failed", rung)
    if "unscored" in found:
        return Standing(setting, names, "waiting", rung)
    values = [float(one) for one in found]
    spread = stdev(values) if len(values) > 1 else None
    return Standing(setting, names, "waiting", rung, fmean(values), spread)


def _as(one: Standing, fate: Literal["stopped", "finished"]) -> Standing:
    return Standing(one.setting, one.trials, fate, one.rung, one.mean, one.spread)
