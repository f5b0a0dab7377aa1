"""What shows only in the tokens: before the queue, or for large data before training."""

from collections.abc import Iterator

import numpy as np
import psutil

from launcher.config.fields import format_size
from launcher.config.schema import Config
from launcher.data.batches import step_examples, steps_per_epoch
from launcher.data.cache import Examples, Prepared
from launcher.errors import InputError
from launcher.federated.clients import clients
from launcher.runs.plan import Plan, Topology
from launcher.sizing import memory, strategy

_STEPS_TRIED = 64


def require_trainable(config: Config, plan: Plan, topology: Topology) -> None:
    data = Prepared(plan.data.cache)
    if not config.data.max_length:
        _require_fit(config, plan, topology, data)
    config.task.check_batches(config, _batches(config, plan, data.train))


def _require_fit(config: Config, plan: Plan, topology: Topology, data: Prepared) -> None:
    """Nothing is cut to suit the hardware, since the result would then depend on that."""
    device = memory.gpu_memory(config) if topology.gpus else None
    limit = strategy.memory_limit(config, topology, device)
    if not (limit or topology.gpus or config.slurm):
        limit = psutil.virtual_memory().total // topology.ranks_per_node
    if not limit:
        return

    def needed(tokens: int) -> int:
        choice = strategy.within(config, plan, topology, limit, tokens)
        return memory.estimate(config, plan.size, topology, choice, tokens).total

    longest, together = data.longest, config.task.sequences_together
    if needed(longest) <= limit:
        return
    shorter = (2**power for power in range(longest.bit_length(), 5, -1))
    fitting = next((n for n in shorter if needed(n * together) <= strategy.USABLE * limit), None)
    if fitting:  # Otherwise the model is too large, and the rows are not to blame.
        split = max(filter(None, (data.train, data.eval)), key=lambda one: one.lengths.max())
        raise InputError(
            f"data.max_length: {split.origin(int(split.lengths.argmax()))} has {longest:,} tokens, "
            f"for which a rank needs about {format_size(needed(longest))} of its "
            f"{format_size(limit)}. {strategy.advice(config, plan.size)} With data.max_length: "
            f"{fitting} longer rows are cut, or with data.long_rows: drop as well left out. To try "
            f"them whole all the same, set data.max_length: {longest}."
        )


def _batches(
    config: Config, plan: Plan, examples: Examples
) -> Iterator[tuple[Examples, list[int], int]]:
    """Some of the steps that will be taken, each as its examples, their indices and its number."""
    train, groups = config.train, [examples]
    if config.federated:
        everyone = clients(config, plan.data, examples)
        groups = [examples.subset(one.train) for one in everyone[:: len(everyone) // 8 + 1]]
    for own in groups:
        steps = steps_per_epoch(train, len(own))
        for step in np.unique(np.linspace(1, steps, _STEPS_TRIED).round().astype(int)).tolist():
            yield own, step_examples(train, len(own), step, config.data.shuffle), step
