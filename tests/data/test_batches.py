import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import get_scheduler

from launcher.config.schema import TrainConfig
from launcher.data.batches import (
    assign,
    assign_padded,
    evaluation_count,
    evaluation_due,
    step_examples,
    total_steps,
    with_steps_to_choose_from,
)
from launcher.training.schedule import learning_rate


@pytest.mark.parametrize(
    ("train", "steps"),
    [({}, 50), ({"epochs": 1.1}, 55), ({"epochs": 1e-9}, 1), ({"steps": 7}, 7)],
)
def test_steps_follow_from_epochs(train, steps):
    assert total_steps(TrainConfig(batch_size=2, **train), 99) == steps


@given(
    st.integers(1, 40),
    st.integers(1, 40),
    st.sampled_from(["eval_steps", "evals_per_epoch", "seed"]),
    st.integers(1, 12),
    st.booleans(),
)
def test_the_plan_counts_the_evaluations_that_a_run_makes(examples, steps, key, value, keep_best):
    train = TrainConfig(batch_size=2, steps=steps, keep_best=keep_best, **{key: value})
    in_the_loop = with_steps_to_choose_from(train, steps)
    made = sum(evaluation_due(in_the_loop, examples, step) for step in range(1, steps + 1))
    assert evaluation_count(train, examples, steps) == made


def test_each_epoch_has_every_example_once_in_an_order_of_its_own():
    def epoch(number, seed):
        train = TrainConfig(batch_size=8, seed=seed)
        return [step_examples(train, 20, 3 * number + step) for step in (1, 2, 3)]

    epochs = [epoch(0, 0), epoch(1, 0), epoch(0, 1), epoch(0, 2**40)]
    for batches in epochs:
        assert [len(batch) for batch in batches] == [8, 8, 4]
        assert sorted(index for batch in batches for index in batch) == list(range(20))
    assert len({str(batches) for batches in epochs}) == 4
    assert epoch(0, 0) == epochs[0]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(2, 300), min_size=1), st.integers(1, 5), st.integers(1, 500))
def test_dealing_loses_nothing_and_keeps_to_the_budget(lengths, ranks, budget):
    turns = assign(lengths, ranks, budget)
    batches = [batch for turn in turns for batch in turn]
    assert all(len(turn) == ranks and any(turn) for turn in turns)
    assert sorted(i for batch in batches for i in batch) == list(range(len(lengths)))
    assert all(len(batch) == 1 or sum(lengths[i] for i in batch) <= budget for batch in batches)


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.lists(st.integers(2, 300), min_size=1, max_size=3), min_size=1),
    st.integers(1, 5),
    st.integers(1, 2000),
    st.sampled_from([1, 64]),
)
def test_padding_counts_against_the_budget(samples, ranks, budget, chunk):
    turns = assign_padded(samples, ranks, budget, chunk)
    batches = [batch for turn in turns for batch in turn]
    assert all(len(turn) == ranks and any(turn) for turn in turns)
    assert sorted(i for batch in batches for i in batch) == list(range(len(samples)))
    for batch in (batch for batch in batches if len(batch) > 1):
        rows = [length for i in batch for length in samples[i]]
        assert len(rows) * math.ceil(max(rows) / chunk) * chunk <= budget


def test_short_examples_are_not_padded_to_a_long_one():
    assert assign_padded([[50]] * 20 + [[700]], 1, 16384) == [[[*range(20)]], [[20]]]


def test_a_little_padding_is_better_than_another_pass():
    assert assign_padded([[50], [48], [45]], 1, 1024) == [[[0, 1, 2]]]


def test_a_padded_step_that_fits_one_rank_is_still_shared_out():
    assert assign_padded([[50]] * 4, 2, 16384) == [[[0, 1], [2, 3]]]


def test_ranks_are_balanced_by_tokens_not_by_examples():
    lengths = [10, 10, 10, 10, 40]
    assert sorted(assign(lengths, 2, 100)[0]) == [[0, 1, 2, 3], [4]]


@pytest.mark.parametrize("warmup", [0, 3, 10, 12])
@pytest.mark.parametrize("schedule", ["constant", "linear", "cosine"])
def test_schedules_are_those_of_transformers(schedule, warmup):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    name = schedule.replace("constant", "constant_with_warmup")
    theirs = get_scheduler(name, optimizer, warmup, 10).lr_lambdas[0]
    train = TrainConfig(learning_rate=0.5, schedule=schedule, warmup_steps=warmup)
    ours = [learning_rate(train, step, 10) for step in range(1, 11)]
    assert ours == pytest.approx([0.5 * theirs(done) for done in range(10)])
