"""The strategy that follows one which ran out of memory.

The failure corrects the estimate. torch's message says how much was allocated and how much there
is room for, and the rank says how far into which micro-batch it had come with that.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from launcher.config.schema import Config
from launcher.runs.plan import Plan, Strategy, Topology
from launcher.runs.records import Fault, Reached
from launcher.sizing import memory, strategy
from launcher.sizing.chunks import TILE

_FILLED = 0.95
"""The share of the room that the corrected estimate may fill."""
_CAUTION = 1.3
"""The part of the pass that was not reached may be estimated worse than the part that was."""
_UNSEEN = 4
"""How many times their estimate the activations are taken to be, where the failure does not say."""
_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}


@dataclass(frozen=True)
class Shortage:
    """The bytes in the message of torch's allocator, which is the same for CUDA and ROCm."""

    asked: int
    allocated: int
    free: int
    cached: int
    capacity: int

    @classmethod
    def read(cls, message: str) -> "Shortage | None":
        size = rf"([\d.]+) ({'|'.join(_UNITS)})"
        phrases = (
            f"Tried to allocate {size}",
            f"{size} is allocated by PyTorch",
            f"{size} is free",
            f"{size} is reserved by PyTorch",
            f"total capacity of {size}",
        )
        found = [match for phrase in phrases if (match := re.search(phrase, message))]
        if len(found) < len(phrases):
            return None
        return cls(*(round(float(match[1]) * _UNITS[match[2]]) for match in found))

    @property
    def room(self) -> int:
        """For tensors. More than was asked for is free only where the process has a quota."""
        return self.allocated + min(self.free, self.asked)

    @property
    def others(self) -> int:
        """About what other processes hold. In a container, torch's own list of them is wrong."""
        own = self.allocated + self.cached + memory.GPU_RUNTIME
        return max(self.capacity - self.free - own, 0)


def with_less_memory(
    config: Config,
    plan: Plan,
    topology: Topology,
    failed: Strategy,
    longest: int,
    fault: Fault,
    host: int | None,
) -> Strategy | None:
    """The fastest way that fits, or else the least. None if none needs less than `failed`."""

    def estimate(choice: Strategy) -> memory.Estimate:
        return memory.estimate(config, plan.size, topology, choice, longest)

    def tokens(choice: Strategy) -> int:
        return memory.micro_batch_tokens(config, plan.size, topology, choice, longest)

    reached = fault.reached
    # The micro-batch may have been far below its budget.
    had = min(reached.tokens, tokens(failed)) if reached else tokens(failed)
    failed = failed.model_copy(update={"token_budget": max(had, longest)})
    before = estimate(failed)
    ways = [
        one
        for one in _lighter(config, plan, topology, failed, longest)
        if estimate(one).tensors < before.tensors
        and strategy.host_suffices(config, plan.size, topology, one, longest, host)
    ]
    if shortage := Shortage.read(fault.message):
        corrected = _corrected(config, plan, topology, failed, longest, shortage, reached)

        def fits(choice: Strategy) -> bool:
            # What was asked for may be a tensor that the estimate does not know, and its gradient.
            unknown = 2 * shortage.asked * tokens(choice) / had if reached else 0
            return corrected(estimate(choice)) + unknown <= _FILLED * shortage.room

    else:

        def fits(choice: Strategy) -> bool:
            goal = before.tensors - max(before.activations * (1 - 1 / _UNSEEN), before.tensors / 10)
            few = tokens(choice) <= max(had // _UNSEEN, longest)
            return few and estimate(choice).tensors <= goal

    return next(filter(fits, ways), None) or min(
        ways, key=lambda one: estimate(one).tensors, default=None
    )


def _corrected(
    config: Config,
    plan: Plan,
    topology: Topology,
    failed: Strategy,
    longest: int,
    shortage: Shortage,
    reached: Reached | None,
) -> Callable[[memory.Estimate], float]:
    """From the estimate of any strategy to the most that it may really need."""
    before = memory.estimate(config, plan.size, topology, failed, longest)
    lasting, wanted = before.weights + before.training, shortage.allocated + shortage.asked
    if not reached:  # While loading. Unless the estimate explains that, it is far too low.
        ratio = max(wanted / lasting, 1) * (1 if lasting > shortage.room else 2)
        return lambda one: ratio * (one.weights + one.training) + _UNSEEN * one.activations
    held = lasting if reached.held_before is None else reached.held_before
    if reached.finished:  # In the optimizer, which may have been far from its own peak.
        held, factor = wanted + before.training, 1.0
    else:
        so_far = memory.held_by_layers(
            config, plan.size, topology, failed, reached.tokens, longest, max(reached.layers, 1)
        )
        # All that the pass has taken is put down to the layers behind it, which errs upwards.
        factor = max((wanted - held) / max(so_far, 1), 1) * (1 if reached.layers else _UNSEEN)
    excess = max(held - lasting, 0)
    return lambda one: one.weights + one.training + excess + _CAUTION * factor * one.activations


def _lighter(
    config: Config, plan: Plan, topology: Topology, failed: Strategy, longest: int
) -> Iterator[Strategy]:
    """From the fastest to the slowest."""
    budgets = [max(failed.token_budget // 2, longest)]
    while budgets[-1] > longest:
        budgets.append(max(budgets[-1] // 2, longest))
    engines = [engine for engine, _ in strategy.engines(config, plan, topology, limit=1)]
    names, name = [*map(strategy.engine_name, engines)], strategy.engine_name(failed.engine)
    later = engines[names.index(name) + 1 :] if name in names else []
    for engine in [failed.engine, *later]:
        choice = failed.model_copy(update={"engine": engine})
        may_recompute = plan.engine.activation_checkpointing is not False
        floor = strategy.least_budget(engine, topology) if may_recompute else 0
        for budget in budgets:
            choice = choice.model_copy(update={"token_budget": budget})
            yield choice
            if may_recompute and (budget // 2 < floor or budget == longest):
                everywhere = {"activation_checkpointing": True, "recomputed_layers": None}
                yield (choice := choice.model_copy(update=everywhere))
        if may_recompute and config.engine.tiled_mlp is None and longest > TILE:
            yield (choice := choice.model_copy(update={"tiled_mlp": True}))
        if may_recompute and config.engine.offload_activations is None and topology.gpus:
            for layers in range(failed.offloaded_layers + 1, plan.size.layers + 1):
                yield choice.model_copy(update={"offloaded_layers": layers})
