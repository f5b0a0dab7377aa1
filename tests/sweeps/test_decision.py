"""Successive halving on given scores."""

import random

import pytest

from launcher.runs.sweep import SweepRecord, Trial
from launcher.sweeps import rounds
from launcher.sweeps.decision import replay

STEPS = [3, 6, None]


def record_of(names, **more):
    """The letter of a name is its setting, and a digit its seed."""
    trials = [Trial(name=n, values={}, setting=n[0], steps=10, rungs=STEPS[:2]) for n in names]
    return SweepRecord(keys=[], trials=trials, rungs=[0.3, 0.6], **more)


def played(curves, order=lambda due: due[0], reached=None, **more):
    """The last decision, and each trial's last rung, if trials end one at a time in that order."""
    record, reached = record_of(curves, **more), dict(reached or {})

    def score(name, rung):
        return curves[name][rung] if reached.get(name, -1) >= rung else "due"

    while (decision := replay(record, score)).due:
        due = order(decision.due)
        reached[due.name] = STEPS.index(due.step)
    return decision, reached


def noise(seed, names="abcdefghi"):
    draw = random.Random(seed).random
    return {name: [draw() for _ in STEPS] for name in names}


@pytest.mark.parametrize("seed", range(5))
def test_the_best_third_goes_on_whoever_ends_first(seed):
    curves = noise(seed)
    second = sorted(curves, key=lambda name: curves[name][0])[:3]
    winner = min(second, key=lambda name: curves[name][1])
    decision, reached = played(curves, random.Random(seed).choice)
    assert decision.winner == winner
    assert reached == dict.fromkeys(curves, 0) | dict.fromkeys(second, 1) | {winner: 2}
    assert rounds.sizes(record_of(curves)) == [9, 3, 1]


@pytest.mark.parametrize("seed", range(5))
def test_added_values_give_the_outcome_of_the_whole_grid_at_once(seed):
    curves = noise(seed)
    _, reached = played({name: curves[name] for name in "abcd"})
    assert played(curves, reached=reached)[0] == played(curves)[0]


def test_the_runner_up_goes_on_if_the_leader_diverges_late():
    curves = {"a": [1, 1, "failed"], "b": [2, 2, 2], "c": [3, 1, 1], "d": ["failed"] * 3}
    decision, _ = played(curves, factor=4)
    assert decision.winner == "b"
    assert [one.fate for one in decision.standings] == ["finished", "stopped", "failed", "failed"]


def test_there_is_no_winner_if_all_fail():
    decision, _ = played({"a": [1, 1, "failed"], "b": ["failed"] * 3})
    assert (decision.failed, decision.winner) == (True, None)


def test_a_lucky_seed_does_not_win_for_its_setting():
    decision, reached = played({"a1": [1] * 3, "a2": [9] * 3, "b1": [5] * 3, "b2": [3] * 3})
    assert (decision.winner, reached) == ("b2", {"a1": 0, "a2": 0, "b1": 2, "b2": 2})
    assert (decision.standings[0].mean, decision.standings[0].spread) == (4, pytest.approx(2**0.5))


def test_a_metric_may_be_better_when_higher_and_a_tie_goes_by_name():
    curves = {"c": [2] * 3, "b": [2] * 3, "a": [1] * 3}
    assert played(curves, higher_is_better=True)[0].winner == "b"
