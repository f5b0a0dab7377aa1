"""Runs that pause, stop early, are finished or are extended, against runs that just go on."""

import pytest
import torch

from launcher.runs import delivery, length, pausing
from launcher.stages import extension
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


def test_finish_gets_its_step_after_an_attempt_that_saved_nothing(tmp_path, llama):
    run = runs.new_run(tmp_path, llama)
    length.request_finish(run, 5)
    assert runs.train(run)
    assert delivery.read(run) == delivery.Delivery(step=5, last_step=5, ended_by="`finish`")


def change(run, **train):
    config = run.config()
    run.store(
        config.model_copy(update={"train": config.train.model_copy(update=train)}), run.plan()
    )


def extend(run, **train):
    extension.begin(run)
    change(run, **train)


@pytest.mark.parametrize("engine", ["fsdp", pytest.param("zero3", marks=pytest.mark.slow)])
def test_4_steps_extended_to_11_on_another_engine_equal_11_steps(tmp_path, llama, engine):
    """An epoch has three steps, of which the last is short. The first run ends within one."""
    sections = {"data": {"shuffle": True}, "train": {"schedule": "constant", "eval_steps": 4}}
    unbroken, run = (runs.new_run(tmp_path / name, llama, **sections) for name in "ab")
    change(unbroken, steps=11)
    assert runs.train(unbroken)
    change(run, steps=None, epochs=1.2)
    assert runs.train(run) and run.saved_step() == 4
    earlier = runs.adapter(run.adapter)

    extend(run, steps=11, epochs=None)
    assert not runs.train(run, engine, 2, stop_after_lines=8)
    torch.testing.assert_close(runs.adapter(run.adapter), earlier, atol=0, rtol=0)
    assert delivery.read(run).step == 4 and not length.is_trained(run)
    assert runs.train(run, engine, 2)

    runs.assert_same_run(run, unbroken)
    assert delivery.read(run).step == 11 and length.is_trained(run)
    kept = runs.adapter(run.earlier / "replaced-1" / "adapter")
    torch.testing.assert_close(kept, earlier, atol=0, rtol=0)


def test_an_extension_follows_the_schedule_of_the_new_length(tmp_path, llama):
    run = runs.new_run(tmp_path, llama, train={"steps": 2, "schedule": "linear", "warmup_steps": 0})
    assert runs.train(run)
    extend(run, steps=5)
    assert runs.train(run)
    shares = [1, 1 / 2, 3 / 5, 2 / 5, 1 / 5]
    assert runs.column(run, "learning_rate") == pytest.approx([2e-3 * one for one in shares])


def test_dpo_is_extended_to_pairs_that_the_reference_has_not_seen(tmp_path, llama):
    pairs = [
        {"prompt": f"{n} and {n}?", "chosen": f"It is {2 * n}.", "rejected": "I do not know."}
        for n in range(16)
    ]
    unbroken, run = (
        runs.new_run(
            tmp_path / str(steps),
            llama,
            pairs[:13],
            pairs[13:],
            task={"type": "dpo"},
            train={"steps": steps, "schedule": "constant", "warmup_steps": 0, "eval_steps": 1},
        )
        for steps in (4, 1)
    )
    assert runs.train(unbroken) and runs.train(run)
    extend(run, steps=4)
    assert runs.train(run)
    runs.assert_same_run(run, unbroken)


def overfitting(folder, llama, **train):
    """The held-out answers have nothing in common with the trained ones."""
    rows, held_out = (
        [{"prompt": f"Say {n}.", "completion": letter * 12} for n in range(4)] for letter in "az"
    )
    settings = {"steps": 60, "learning_rate": 5e-3, "schedule": "constant", "eval_steps": 2}
    settings |= {"early_stopping": 3, "keep_best": True}
    return runs.new_run(folder, llama, rows, held_out, train=settings | train)


def test_early_stopping_stops_at_one_step_on_any_ranks_and_across_a_preemption(tmp_path, llama):
    unbroken, run = (overfitting(tmp_path / name, llama) for name in "ab")
    assert runs.train(unbroken)
    losses = {one["step"]: one["eval_loss"] for one in runs.metrics(unbroken) if "eval_loss" in one}
    best = min(losses.keys() - {0}, key=losses.get)
    made = unbroken.read(delivery.RECORD, delivery.Delivery)
    assert (made.step, made.last_step, made.ended_by) == (best, best + 6, "early stopping")
    delivered, saved = map(runs.adapter, (unbroken.adapter, unbroken.checkpoints / f"step-{best}"))
    torch.testing.assert_close(delivered, saved, atol=0, rtol=0)

    # Two of the three evaluations that are no better come before the signal.
    assert not runs.train(run, ranks=2, stop_after_lines=len(runs.metrics(unbroken)) - 3)
    assert run.saved_step() == best + 5
    assert runs.train(run, ranks=2)
    assert delivery.read(run) == made

    before = unbroken.adapter.stat().st_ino
    extend(unbroken, steps=70)
    assert runs.train(unbroken)
    assert delivery.read(unbroken) == made.model_copy(update={"last_step": best + 12})
    assert unbroken.adapter.stat().st_ino == before and not unbroken.earlier.exists()


def test_keep_best_has_steps_to_choose_from_unasked(tmp_path, llama):
    run = overfitting(tmp_path, llama, steps=20, eval_steps=None, early_stopping=None)
    run.write("plan", run.plan().model_copy(update={"defaults": 2}))
    assert runs.train(run)
    assert [one["step"] for one in runs.metrics(run) if "eval_loss" in one] == [*range(0, 21, 2)]
    assert delivery.read(run).step < 20
