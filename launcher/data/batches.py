"""Which examples make a step, and how they are assigned to the ranks.

A step is defined without the ranks, so the result does not depend on their number.
"""

import heapq
import math
from bisect import bisect_left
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


def warmup_steps(train: TrainConfig, steps: int) -> int:
    """Of a run of so many steps. A ratio is rounded as by transformers: 0.07 of 100 gives 8."""
    # A warm-up starts at a rate of zero, so a run of one step would learn nothing.
    by_ratio = math.ceil(steps * train.warmup_ratio) if steps > 1 else 0
    return train.warmup_steps or by_ratio


def evaluation_due(train: TrainConfig, examples: int, step: int) -> bool:
    """Whether the config asks for an evaluation after this step. Step 0 and the last have one."""
    if step in (0, total_steps(train, examples)):
        return True
    return _falls_on(step, train.eval_steps, train.evals_per_epoch, train, examples)


def with_steps_to_choose_from(train: TrainConfig, steps: int) -> TrainConfig:
    """`keep_best` evaluates after each tenth of the run, unless the config says how often."""
    if not train.keep_best or train.eval_steps or train.evals_per_epoch:
        return train
    return train.model_copy(update={"eval_steps": math.ceil(steps / 10)})


def evaluation_count(train: TrainConfig, examples: int, steps: int) -> int:
    """Without the one before training."""
    if train.evals_per_epoch:
        per_epoch = steps_per_epoch(train, examples)
        return (steps - 1) * min(train.evals_per_epoch, per_epoch) // per_epoch + 1
    return math.ceil(steps / (with_steps_to_choose_from(train, steps).eval_steps or steps))


def checkpoint_due(train: TrainConfig, examples: int, step: int, late: bool) -> bool:
    """Whether the config asks for a checkpoint after this step. It is `late` once
    `checkpoint_interval` has passed."""
    by_step = _falls_on(step, train.checkpoint_steps, train.checkpoints_per_epoch, train, examples)
    return by_step or (late and not train.checkpoint_steps)


def _falls_on(
    step: int, every: int | None, per_epoch: int | None, train: TrainConfig, examples: int
) -> bool:
    if per_epoch:  # The step completes one of an epoch's equal parts, so there is no drift.
        return step * per_epoch % steps_per_epoch(train, examples) < per_epoch
    return every is not None and step % every == 0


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
    samples: Sequence[Sequence[int]], ranks: int, budget: int, chunk: int = 1
) -> list[list[list[int]]]:
    """As `assign`, for samples of sequences that are padded to the longest of their micro-batch.

    Padding counts against the budget, with each row rounded up to a multiple of `chunk`. Samples
    of like length go together, and another micro-step is taken where that saves enough padding.
    """
    order = sorted(range(len(samples)), key=lambda position: -max(samples[position]))
    widths = np.array([max(samples[position]) for position in order])
    rows = np.cumsum([0, *(len(samples[position]) for position in order)])
    # In tokens. The larger a device is, the more of them it takes to keep it busy.
    pass_cost = min(max(budget // 16, 32), 1024)

    def ends(limit: int, widths: np.ndarray) -> np.ndarray:
        """For each sample, where a micro-batch that begins with it must end."""
        fitting = np.searchsorted(rows, rows[:-1] + limit // widths, side="right") - 1
        return np.maximum(fitting, np.arange(len(order)) + 1)

    def size(batch: range) -> int:
        return int((rows[batch.stop] - rows[batch.start]) * widths[batch.start])

    def cost(batches: list[range]) -> int:
        return sum(size(batch) + pass_cost for batch in batches[::ranks])

    furthest = ends(budget, -(-widths // chunk) * chunk)
    options = [_least_padding(widths, rows, furthest, pass_cost)]
    if ranks > 1:
        # Ranks wait for each other, so micro-batches of even size may be worth more padding.
        def filled(limit: int) -> list[range]:
            return _runs(np.minimum(ends(limit, widths), furthest))

        fewest = math.ceil(len(filled(budget)) / ranks)
        for micro_steps in {fewest, fewest + 1, math.ceil(len(options[0]) / ranks)}:
            wanted = -micro_steps * ranks
            options.append(
                filled(bisect_left(range(budget), wanted, key=lambda n: -len(filled(n))))
            )
    best = min((sorted(option, key=size, reverse=True) for option in options), key=cost)
    batches = [order[batch.start : batch.stop] for batch in best]
    batches += [[] for _ in range(-len(batches) % ranks)]
    return [batches[start : start + ranks] for start in range(0, len(batches), ranks)]


def _least_padding(
    widths: np.ndarray, rows: np.ndarray, furthest: np.ndarray, pass_cost: int
) -> list[range]:
    """The cuts with the fewest tokens, passes included, by dynamic programming from the end."""
    costs, ends = np.zeros(len(rows), int), np.zeros(len(widths), int)
    for start in reversed(range(len(widths))):
        later = slice(start + 1, furthest[start] + 1)
        totals = (rows[later] - rows[start]) * widths[start] + costs[later]
        best = totals.argmin()
        costs[start], ends[start] = totals[best] + pass_cost, start + 1 + best
    return _runs(ends)


def _runs(ends: np.ndarray) -> list[range]:
    """From the first sample on, each up to the end that is given for its first."""
    runs, start = [], 0
    while start < len(ends):
        runs.append(range(start, ends[start]))
        start = runs[-1].stop
    return runs
