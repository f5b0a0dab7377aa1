"""What shows only in the tokens: before the queue, or for large data before training."""

import numpy as np
import psutil

from launcher.config.fields import format_size
from launcher.config.schema import Config
from launcher.config.task import RETRIEVAL
from launcher.data.batches import step_examples, steps_per_epoch
from launcher.data.cache import Examples, Prepared
from launcher.data.queries import Row, has_negative
from launcher.errors import InputError
from launcher.federated.clients import clients
from launcher.runs.plan import Plan, Topology
from launcher.sizing import memory, strategy

_STEPS_TRIED = 64


def require_trainable(config: Config, plan: Plan, layout: Topology) -> None:
    data = Prepared(plan.data.cache)
    if not config.data.max_length:
        _require_fit(config, plan, layout, data)
    if config.task.type in RETRIEVAL:
        _require_negatives(config, plan, data.train)


def _require_fit(config: Config, plan: Plan, layout: Topology, data: Prepared) -> None:
    """Nothing is cut to suit the hardware, since the result would then depend on that."""
    device = memory.gpu_memory(config) if layout.gpus else None
    limit = strategy.memory_limit(config, layout, device)
    if not (limit or layout.gpus or config.slurm):
        limit = psutil.virtual_memory().total // layout.ranks_per_node
    if not limit:
        return

    def needed(tokens: int) -> int:
        choice = strategy.within(config, plan, layout, limit, tokens)
        return memory.estimate(config, plan.size, layout, choice, tokens).total

    longest, together = data.longest, config.task.sequences_together
    if needed(longest) <= limit:
        return
    shorter = (2**power for power in range(longest.bit_length(), 5, -1))
    fitting = next((n for n in shorter if needed(n * together) <= strategy.USABLE * limit), None)
    if fitting:  # Otherwise the model is too large, and the rows are not to blame.
        side = max(filter(None, (data.train, data.eval)), key=lambda one: one.lengths.max())
        raise InputError(
            f"data.max_length: {side.origin(int(side.lengths.argmax()))} has {longest:,} tokens, "
            f"for which a rank needs about {format_size(needed(longest))} of its "
            f"{format_size(limit)}. {strategy.advice(config)} With data.max_length: {fitting} "
            "longer rows are cut, or with data.long_rows: drop as well left out. To try them whole "
            f"all the same, set data.max_length: {longest}."
        )


def _require_negatives(config: Config, plan: Plan, examples: Examples) -> None:
    """On the steps that will be taken. An odd one without, such as an epoch's last, is harmless."""
    train, groups = config.train, [examples]
    if config.federated:
        everyone = clients(config, plan.data, examples)
        groups = [examples.subset(one.train) for one in everyone[:: len(everyone) // 8 + 1]]
    tried, without = 0, []
    for own in groups:
        steps = steps_per_epoch(train, len(own))
        for step in np.unique(np.linspace(1, steps, _STEPS_TRIED).round().astype(int)).tolist():
            indices = step_examples(train, len(own), step, config.data.shuffle)
            rows = [Row.of(own, index) for index in indices]
            drawn = [
                row.drawn(config.task.group_size, train.seed, step, index)
                for row, index in zip(rows, indices, strict=True)
            ]
            tried += 1
            without += [own.origin(indices[0])] * (not has_negative(rows, drawn))
    if 2 * len(without) > tried:
        shuffle = "" if config.data.shuffle else " set data.shuffle: true,"
        raise InputError(
            f"data.train: {len(without)} of the {tried} batches tried hold no negative, such as "
            f"that with {without[0]}: each passage in them is a positive of each query, so they "
            f"teach nothing. Add negatives or other queries,{shuffle} or raise train.batch_size."
        )
