"""The engine, token budget and activation checkpointing, where the config leaves them open."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Protocol

from launcher.config.engine_request import EngineRequest
from launcher.config.fields import format_size
from launcher.config.schema import Config
from launcher.errors import InputError
from launcher.runs.plan import Plan, Strategy, Topology
from launcher.runs.size import ModelSize
from launcher.sizing.memory import estimate, quantizable, quantization, shards_base

USABLE = 0.85
"""The share of a rank's memory that an estimate may fill. The rest is for fragments and error."""

_GPU_BUDGETS = (16384, 8192, 4096, 2048)
_CPU_BUDGETS = (2048, 1024)
"""A CPU gains from the larger one only where the base is gathered for each micro-batch."""
_LEAST_GATHERED_NEARBY, _LEAST_GATHERED_FROM_AFAR = 4096, 16384
"""A sharded base is gathered twice for each micro-batch, however few tokens that has. Below these
budgets, a smaller one costs more than activation checkpointing does."""


class Lowered(Protocol):
    """What an attempt is told after an earlier one ran out of memory."""

    token_budget: int | None
    activation_checkpointing: bool
    engine: str | None


def memory_limit(config: Config, topology: Topology, device_memory: int | None) -> int | None:
    """One rank's, where it is known. `device_memory` is a GPU's."""
    if not topology.gpus and config.slurm and config.slurm.memory:
        return config.slurm.memory // topology.ranks_per_node
    return device_memory


def choose(
    config: Config, plan: Plan, topology: Topology, device_memory: int | None, longest_example: int
) -> Strategy:
    limit = memory_limit(config, topology, device_memory)
    return within(config, plan, topology, limit, longest_example)


def within(
    config: Config, plan: Plan, topology: Topology, limit: int | None, longest_example: int
) -> Strategy:
    """The fastest way that fits, or the one with the least memory if none does."""
    tried = []
    for engine, reason in _engines(config, plan, topology, limit):
        for budget, checkpointed in _batches(config, engine, topology, limit, plan.size.layers):
            choice = Strategy(
                engine=engine,
                token_budget=config.engine.token_budget or max(budget, longest_example),
                activation_checkpointing=checkpointed != 0,
                recomputed_layers=checkpointed or None,
                reason=reason,
            )
            needed = estimate(config, plan.size, topology, choice, longest_example).total
            if not limit or needed <= USABLE * limit:
                return choice
            tried.append((needed, choice))
    needed, choice = min(tried, key=lambda pair: pair[0])
    device = "GPU" if topology.gpus else "rank"
    reason = f"needs the least memory, but {format_size(needed)} per {device} may be too much"
    return choice.model_copy(update={"reason": reason})


def _batches(
    config: Config, engine: EngineRequest, topology: Topology, limit: int | None, layers: int
) -> Iterator[tuple[int, int | None]]:
    """Token budgets with a number of checkpointed layers (None for all), the fastest first."""
    sharded = shards_base(engine) and (topology.ranks > 1 or engine.offload_parameters)
    if config.engine.token_budget:
        budgets: Sequence[int] = [config.engine.token_budget]
    elif topology.gpus:
        budgets = _GPU_BUDGETS if limit else _GPU_BUDGETS[-1:]
    else:
        budgets = _CPU_BUDGETS if sharded else _CPU_BUDGETS[-1:]
    least = budgets[-1]
    if sharded:
        near = (engine.shard_within_node or topology.nodes == 1) and not engine.offload_parameters
        least = max(least, _LEAST_GATHERED_NEARBY if near else _LEAST_GATHERED_FROM_AFAR)
    asked = engine.activation_checkpointing
    for budget in budgets:
        yield budget, None if asked else 0
        if asked is None and budget <= least:
            yield from ((budget, count) for count in [*range(1, layers), None])


def with_less_memory(
    config: Config, plan: Plan, topology: Topology, failed: Strategy, longest: int, reached: int
) -> Strategy | None:
    """The fastest way that needs clearly less than one that ran out of memory, or else the least.

    `reached` is the most tokens that a micro-batch really had, which may be far below its budget.
    """

    def needed(choice: Strategy) -> int:
        return estimate(config, plan.size, topology, choice, longest).tensors

    failed = failed.model_copy(update={"token_budget": max(reached, longest)})
    before = estimate(config, plan.size, topology, failed, longest)
    goal = before.tensors - max(before.activations / 3, before.tensors / 10)
    ways = _lighter(config, plan, topology, failed, longest)
    lighter = [one for one in ways if needed(one) < before.tensors]
    return next((one for one in lighter if needed(one) <= goal), None) or min(
        lighter, key=needed, default=None
    )


def _lighter(
    config: Config, plan: Plan, topology: Topology, failed: Strategy, longest: int
) -> Iterator[Strategy]:
    """Smaller micro-batches first, then checkpointing in all layers, then more sharding."""
    budgets = [failed.token_budget]
    while budgets[-1] > longest:
        budgets.append(max(budgets[-1] // 2, longest))
    recomputing: list[dict[str, object]] = [{}]
    if plan.engine.activation_checkpointing is not False:
        recomputing.append({"activation_checkpointing": True, "recomputed_layers": None})
    engines = [engine for engine, _ in _engines(config, plan, topology, limit=1)]
    names, name = [*map(engine_name, engines)], engine_name(failed.engine)
    later = engines[names.index(name) + 1 :] if name in names else []
    for engine, layers, budget in product([failed.engine, *later], recomputing, budgets):
        yield failed.model_copy(update={"engine": engine, "token_budget": budget, **layers})


def repeated(
    config: Config, plan: Plan, topology: Topology, choice: Strategy, lowered: Lowered
) -> Strategy:
    """`choice`, with what earlier attempts have learnt from running out of memory."""
    choice = choice.model_copy(update={"token_budget": lowered.token_budget or choice.token_budget})
    if lowered.activation_checkpointing:
        choice.activation_checkpointing, choice.recomputed_layers = True, None
    for engine, _ in _engines(config, plan, topology, limit=1):
        if engine_name(engine) == lowered.engine:
            choice.engine, choice.reason = engine, "memory ran out with less sharding"
    return choice


def advice(config: Config, size: ModelSize) -> str:
    ways = ["more GPUs with engine.type: auto"]
    if config.full:
        ways.append("an adapter")
    elif not quantization(config, size) and 2 * quantizable(size) > size.parameters:
        ways.append("model.quantize")  # It leaves a mixture's fused experts as they are.
    return f"Use {', '.join(ways)}, engine.offload or shorter rows."


def require_possible(
    config: Config, plan: Plan, topology: Topology, choice: Strategy, device_memory: int | None
) -> None:
    """Only the weights' size is certain enough to refuse a run."""
    needed = estimate(config, plan.size, topology, choice, 0)
    weights = needed.weights + needed.training * config.full
    what = "weights, gradients and moments" if config.full else "weights"
    if device_memory and weights > device_memory:
        raise InputError(
            f"engine: with {engine_name(choice.engine)}, the {what} alone take "
            f"{format_size(weights)} of a GPU that has {format_size(device_memory)}. "
            f"{advice(config, plan.size)} If the GPUs are larger, say so in slurm.gpu_memory."
        )


def _engines(
    config: Config, plan: Plan, topology: Topology, limit: int | None
) -> Iterator[tuple[EngineRequest, str]]:
    """From the least traffic to the most: weights move only if they do not fit."""
    request, quantized = plan.engine, quantization(config, plan.size)
    widest = "fsdp" if quantized else "deepspeed"  # DeepSpeed cannot hold quantized weights.

    def engine(kind: str, **settings: bool) -> EngineRequest:
        return request.model_copy(update={"kind": kind, **settings})

    held = "the model with its optimizer" if config.full else "the base"
    moving = "gradients" if config.full else "the adapter's gradients"
    if request.kind != "auto":
        yield request, f"as engine.{'config' if config.engine.config else 'type'} asks"
    elif request.offload_parameters:
        yield engine(widest), "engine.offload needs a sharded base"
    elif quantized == "int8":
        yield engine("ddp"), "an int8 base is not sharded"
    elif not limit and topology.gpus:
        yield engine("ddp"), "for now; the job chooses when it sees its GPUs"
    elif not limit:
        yield engine("ddp"), f"on CPUs each rank keeps {held}, so only {moving} move"
    else:
        device = "one GPU" if topology.gpus else "one rank's memory"
        yield engine("ddp"), f"{held} fits {device}, so only {moving} move"
        if topology.ranks_per_node > 1:
            yield (
                engine("fsdp", shard_within_node=True),
                f"{held} fits one node but not {device}, so it is sharded within each node",
            )
        if topology.nodes > 1:
            yield engine(widest), f"{held} does not fit one node, so all nodes share it"
        # Never offload unasked: its host memory has to be requested before the job sees its GPUs.


def engine_name(engine: EngineRequest) -> str:
    name = f"zero{engine.zero_stage}" if engine.kind == "deepspeed" else engine.kind
    within = " within each node" if engine.shard_within_node else ""
    offload = " with offload" if engine.offload_parameters or engine.offload_optimizer else ""
    return name + within + offload
