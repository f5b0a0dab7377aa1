"""The engine, the token budget and what becomes of activations, where the config leaves it open."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Protocol

from launcher.config.engine_request import EngineRequest
from launcher.config.fields import format_size
from launcher.config.schema import Config
from launcher.errors import InputError
from launcher.runs.plan import Plan, Strategy, Topology
from launcher.runs.size import ModelSize
from launcher.sizing.chunks import TILE
from launcher.sizing.host import host_limit
from launcher.sizing.memory import (
    GIB,
    MARGIN,
    estimate,
    host_memory,
    quantizable,
    quantization,
    shards_base,
)

USABLE = 0.85
"""The share of a rank's memory that an estimate may fill. The rest is for fragments and error."""

_USUAL_GPU = 80 * GIB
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
    tiled_mlp: bool
    offloaded_layers: int
    engine: str | None


def memory_limit(config: Config, topology: Topology, device_memory: int | None) -> int | None:
    """One rank's, where it is known. `device_memory` is a GPU's."""
    if not topology.gpus and config.slurm and config.slurm.memory:
        return config.slurm.memory // topology.ranks_per_node
    return device_memory


def choose(
    config: Config,
    plan: Plan,
    topology: Topology,
    device_memory: int | None,
    longest_example: int,
    running: bool = False,
) -> Strategy:
    """A job that is `running` has to make do with the host memory that it was given."""
    limit = memory_limit(config, topology, device_memory)
    return within(config, plan, topology, limit, longest_example, running)


def within(
    config: Config,
    plan: Plan,
    topology: Topology,
    limit: int | None,
    longest_example: int,
    running: bool = False,
) -> Strategy:
    """The fastest way that fits, or the one with the least memory if none does."""
    tried = []
    for choice in _ways(config, plan, topology, limit, longest_example, running):
        needed = estimate(config, plan.size, topology, choice, longest_example).total
        if not limit or needed <= USABLE * limit:
            return choice
        tried.append((needed, choice))
    needed, choice = min(tried, key=lambda pair: pair[0])
    device = "GPU" if topology.gpus else "rank"
    reason = f"needs the least memory, but {format_size(needed)} per {device} may be too much"
    return choice.model_copy(update={"reason": reason})


def _ways(
    config: Config, plan: Plan, topology: Topology, limit: int | None, longest: int, running: bool
) -> Iterator[Strategy]:
    """The fastest first. Offloading comes after all engines, because it takes host memory."""
    asked, layers = config.engine, plan.size.layers
    may_recompute = plan.engine.activation_checkpointing is not False
    may_offload = may_recompute and topology.gpus
    least = []
    for engine, reason in engines(config, plan, topology, limit):
        for budget, checkpointed in _batches(config, engine, topology, limit, layers):
            choice = Strategy(
                engine=engine,
                token_budget=asked.token_budget or max(budget, longest),
                activation_checkpointing=checkpointed != 0,
                recomputed_layers=checkpointed or None,
                tiled_mlp=bool(asked.tiled_mlp),
                offloaded_layers=layers if may_offload and asked.offload_activations else 0,
                reason=reason,
            )
            yield choice
        if may_recompute and asked.tiled_mlp is None and longest > TILE:
            yield (choice := choice.model_copy(update={"tiled_mlp": True}))
        least.append(choice)
    if may_offload and asked.offload_activations is None:
        host = host_limit(config, running)
        for choice, count in product(least, range(1, layers + 1)):
            offloading = choice.model_copy(update={"offloaded_layers": count})
            if host_suffices(config, plan.size, topology, offloading, longest, host):
                yield offloading


def host_suffices(
    config: Config,
    size: ModelSize,
    topology: Topology,
    choice: Strategy,
    longest: int,
    host: int | None,
) -> bool:
    """For the offloaded activations. Slurm would kill a job that passes its memory."""
    if not (host and choice.offloaded_layers) or config.engine.offload_activations:
        return True
    return host_memory(config, size, topology, choice, longest) / MARGIN <= USABLE * host


def host_request(
    config: Config, plan: Plan, topology: Topology, choice: Strategy, device_memory: int | None
) -> int:
    """Bytes to ask for on each node. GPUs of unknown size get what the usual ones would offload."""
    if topology.gpus and not device_memory:
        usual = choose(config, plan, topology, _USUAL_GPU, plan.longest)
        choice = choice.model_copy(update={"offloaded_layers": usual.offloaded_layers})
    return host_memory(config, plan.size, topology, choice, plan.longest)


def _batches(
    config: Config, engine: EngineRequest, topology: Topology, limit: int | None, layers: int
) -> Iterator[tuple[int, int | None]]:
    """Token budgets with a number of checkpointed layers (None for all), the fastest first."""
    if config.engine.token_budget:
        budgets: Sequence[int] = [config.engine.token_budget]
    elif topology.gpus:
        budgets = _GPU_BUDGETS if limit else _GPU_BUDGETS[-1:]
    else:
        budgets = _CPU_BUDGETS if _is_gathered(engine, topology) else _CPU_BUDGETS[-1:]
    least = max(budgets[-1], least_budget(engine, topology))
    asked = engine.activation_checkpointing
    for budget in budgets:
        yield budget, None if asked else 0
        if asked is None and budget <= least:
            yield from ((budget, count) for count in [*range(1, layers), None])


def least_budget(engine: EngineRequest, topology: Topology) -> int:
    """Below it, activation checkpointing costs less than smaller micro-batches do."""
    if not _is_gathered(engine, topology):
        return (_GPU_BUDGETS if topology.gpus else _CPU_BUDGETS)[-1]
    near = (engine.shard_within_node or topology.nodes == 1) and not engine.offload_parameters
    return _LEAST_GATHERED_NEARBY if near else _LEAST_GATHERED_FROM_AFAR


def _is_gathered(engine: EngineRequest, topology: Topology) -> bool:
    return shards_base(engine) and (topology.ranks > 1 or engine.offload_parameters)


def repeated(
    config: Config, plan: Plan, topology: Topology, choice: Strategy, lowered: Lowered
) -> Strategy:
    """`choice`, with what earlier attempts have learnt from running out of memory."""
    choice = choice.model_copy(update={"token_budget": lowered.token_budget or choice.token_budget})
    if lowered.activation_checkpointing:
        choice.activation_checkpointing, choice.recomputed_layers = True, None
    choice.tiled_mlp |= lowered.tiled_mlp
    choice.offloaded_layers = max(choice.offloaded_layers, lowered.offloaded_layers)
    for engine, _ in engines(config, plan, topology, limit=1):
        if engine_name(engine) == lowered.engine:
            choice.engine, choice.reason = engine, "memory ran out with less sharding"
    return choice


def advice(config: Config, size: ModelSize) -> str:
    ways = ["more GPUs with engine.type: auto"]
    if config.full:
        ways.append("an adapter")
    elif not quantization(config, size) and 2 * quantizable(size) > size.parameters:
        ways.append("model.quantize")  # It leaves a mixture's fused experts as they are.
    if config.slurm and config.slurm.memory and size.activations and size.activations.tiled:
        ways.append("more slurm.memory for offloaded activations")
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


def engines(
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
        # Weights are never offloaded unasked: that takes host memory, and is slow.


def engine_name(engine: EngineRequest) -> str:
    name = f"zero{engine.zero_stage}" if engine.kind == "deepspeed" else engine.kind
    within = " within each node" if engine.shard_within_node else ""
    offload = " with offload" if engine.offload_parameters or engine.offload_optimizer else ""
    return name + within + offload
