"""Which examples make a step, and how they are assigned to the ranks.

A step is defined without the ranks, so the result does not depend on their number.
"""

import heapq
import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import count

import numpy as np

from launcher.config.schema import TrainConfig


def steps_per_epoch(train: TrainConfig, examples: int) -> int:
    return math.ceil(examples / train.batch_size)


def total_steps(train: TrainConfig, examples: int) -> int:
    # Rounded first, or 1.1 epochs of 50 steps would be 56.
    by_epochs = math.ceil(round((train.epochs or 1) * steps_per_epoch(train, examples), 6))
    return train.steps or max(by_epochs, 1)


@lru_cache(maxsize=1)
def _order(examples: int, seed: int, epoch: int) -> np.ndarray:
    # RandomState's stream, unlike Generator's, is the same in every release of numpy.
    return np.random.RandomState([*divmod(seed, 2**32), epoch]).permutation(examples)


def step_examples(train: TrainConfig, examples: int, step: int, shuffle: bool = True) -> list[int]:
    """The indices of a step's examples. Steps count from 1; an epoch's last may be short."""
    epoch, batch = divmod(step - 1, steps_per_epoch(train, examples))
    order = _order(examples, train.seed, epoch) if shuffle else range(examples)
    start = batch * train.batch_size
    return [int(index) for index in order[start : start + train.batch_size]]


def assign(lengths: Sequence[int], ranks: int, budget: int) -> list[list[list[int]]]:
    """Positions in `lengths`, as `result[micro_step][rank]`: one micro-batch, which may be empty.

    Sharded ranks wait for each other at every layer, so there are few micro-steps, and the
    micro-batches of each are alike in size. An example that is longer than the budget goes alone.
    """
    sizes = [min(length, budget) for length in lengths]
    longest_first = sorted(range(len(lengths)), key=lambda position: -lengths[position])
    for micro_steps in count(math.ceil(sum(sizes) / (budget * ranks))):
        bins: list[tuple[int, int, list[int]]] = [(0, n, []) for n in range(micro_steps * ranks)]
        for position in longest_first:
            load, number, members = bins[0]
            if load + sizes[position] > budget:
                break
            members.append(position)
            heapq.heapreplace(bins, (load + sizes[position], number, members))
        else:
            break
    batches = [members for _, _, members in sorted(bins, key=lambda bin: (-bin[0], bin[1]))]
    return [batches[start : start + ranks] for start in range(0, len(batches), ranks)]


def assign_padded(
    samples: Sequence[Sequence[int]], ranks: int, budget: int
) -> list[list[list[int]]]:
    """As `assign`, for samples of sequences that are padded to the longest of their micro-batch."""
    # A step that is smaller than the budget is still shared out.
    share = math.ceil(len(samples) / ranks) * max(map(len, samples)) * max(map(max, samples))
    batches: list[list[int]] = []
    rows = width = 0
    for position in sorted(range(len(samples)), key=lambda position: -max(samples[position])):
        rows += len(samples[position])
        if not batches or rows * width > min(budget, share):
            batches.append([])
            rows, width = len(samples[position]), max(samples[position])
        batches[-1].append(position)
    batches += [[] for _ in range(-len(batches) % ranks)]
    return [batches[start : start + ranks] for start in range(0, len(batches), ranks)]
