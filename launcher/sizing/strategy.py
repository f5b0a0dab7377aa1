"""The engine, token budget and activation checkpointing, where the config leaves them open."""

from collections.abc import Iterator, Sequence

from launcher.config.engine_request import EngineRequest
from launcher.config.fields import format_size
from launcher.config.schema import Config
from launcher.errors import InputError
from launcher.runs.plan import Plan, Strategy, Topology
from launcher.sizing.memory import estimate, shards_base

USABLE = 0.85
"""The share of a rank's memory that an estimate may fill. The rest is for fragments and error."""

_GPU_BUDGETS = (16384, 8192, 4096, 2048)
_CPU_BUDGETS = (2048, 1024)
"""A CPU gains from the larger one only where the base is gathered for each micro-batch."""
_LEAST_GATHERED_NEARBY, _LEAST_GATHERED_FROM_AFAR = 4096, 16384
"""A sharded base is gathered twice for each micro-batch, however few tokens that has. Below these
budgets, a smaller one costs more than activation checkpointing does."""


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
    for engine, reason in _engines(config, plan.engine, topology, limit):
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


def advice(config: Config) -> str:
    smaller = "an adapter" if config.full else "model.quantize"
    return f"Use more GPUs with engine.type: auto, {smaller}, engine.offload or shorter rows."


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
            f"{advice(config)} If the GPUs are larger, say so in slurm.gpu_memory."
        )


def _engines(
    config: Config, request: EngineRequest, topology: Topology, limit: int | None
) -> Iterator[tuple[EngineRequest, str]]:
    """From the least traffic to the most: weights move only if they do not fit."""

    def engine(kind: str, **settings: bool) -> EngineRequest:
        return request.model_copy(update={"kind": kind, **settings})

    held = "the model with its optimizer" if config.full else "the base"
    moving = "gradients" if config.full else "the adapter's gradients"
    if request.kind != "auto":
        yield request, f"as engine.{'config' if config.engine.config else 'type'} asks"
    elif request.offload_parameters:
        yield engine("deepspeed"), "engine.offload needs a sharded base"
    elif config.model.quantize:
        yield engine("ddp"), "a quantized base is not sharded"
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
            yield engine("deepspeed"), f"{held} does not fit one node, so all nodes share it"
        # Never offload unasked: its host memory has to be requested before the job sees its GPUs.


def engine_name(engine: EngineRequest) -> str:
    name = f"zero{engine.zero_stage}" if engine.kind == "deepspeed" else engine.kind
    within = " within each node" if engine.shard_within_node else ""
    offload = " with offload" if engine.offload_parameters or engine.offload_optimizer else ""
    return name + within + offload
