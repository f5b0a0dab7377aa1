"""Runs that pause, stop early, are finished or are extended, against runs that just go on."""

import pytest

from launcher.runs import delivery, pausing
from tests.training import runs

pytestmark = pytest.mark.ranks


def test_pauses_leave_no_trace_in_the_run(tmp_path, llama):
    train = {"eval_steps": 4, "keep_best": True}
    unbroken, run = (runs.new_run(tmp_path / name, llama, train=train) for name in "ab")
    assert runs.train(unbroken)

    for step in (3, 4):
        pausing.pause_at(run, step, "for a test", evaluate_at=[2, 7])
        assert not pausing.reached(run)
        assert not runs.train(run)
        assert pausing.reached(run).message == f"paused at step {step} for a test"
        assert run.saved_step() == step and not run.adapter.exists()
    assert delivery.read(run) is None
    pausing.lift(run)
    assert runs.train(run)

    runs.assert_same_run(run, unbroken)
    losses = {step: one["eval_loss"] for step, one in pausing.evaluations(run).items()}
    assert list(losses) == [2, 3, 4, 7]
    assert losses[4] == runs.column(run, "eval_loss")[1] != losses[3]
