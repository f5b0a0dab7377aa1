"""The engine, token budget and activation checkpointing, where the config leaves them open."""

from collections.abc import Iterator

from launcher.checks.memory import estimate
from launcher.config.fields import format_size
from launcher.config.schema import Config
from launcher.errors import InputError
from launcher.runs.plan import Choice, EngineRequest, Layout, Plan

USABLE = 0.85
"""The share of a GPU that an estimate may fill. The rest is for fragmentation and error."""

_CPU_BUDGET = 1024
_GPU_BUDGETS = (16384, 8192, 4096, 2048)


def choose(
    config: Config, plan: Plan, layout: Layout, device_memory: int | None, longest_example: int
) -> Choice:
    """The fastest way that fits, or the leanest if none does. No `device_memory`, no limit."""
    budgets = [_CPU_BUDGET]
    if layout.gpus:
        budgets = list(_GPU_BUDGETS if device_memory else _GPU_BUDGETS[-1:])
    if config.engine.token_budget:
        budgets = [config.engine.token_budget]
    asked = plan.engine.activation_checkpointing

    for engine, reason in _engines(config, plan.engine, layout, device_memory):
        for checkpointing in (False, True) if asked is None else (asked,):
            for budget in budgets:
                choice = Choice(
                    engine=engine,
                    token_budget=config.engine.token_budget or max(budget, longest_example),
                    activation_checkpointing=checkpointing,
                    reason=reason,
                )
                needed = estimate(config, plan.size, layout, choice, longest_example).total
                if not device_memory or needed <= USABLE * device_memory:
                    return choice
    reason = f"the leanest way, though {format_size(needed)} per GPU may be too much"
    return choice.model_copy(update={"reason": reason})


def advice(config: Config) -> str:
    smaller = "an adapter" if config.full else "model.quantize"
    return f"Use more GPUs with engine.type: auto, {smaller}, engine.offload or shorter rows."


def require_possible(
    config: Config, plan: Plan, layout: Layout, choice: Choice, device_memory: int | None
) -> None:
    """Only the weights' size is certain enough to refuse a run."""
    needed = estimate(config, plan.size, layout, choice, 0)
    weights = needed.weights + needed.training * config.full
    what = "weights, gradients and moments" if config.full else "weights"
    if device_memory and weights > device_memory:
        raise InputError(
            f"engine: with {engine_name(choice.engine)}, the {what} alone take "
            f"{format_size(weights)} of a GPU that has {format_size(device_memory)}. "
            f"{advice(config)} If the GPUs are larger, say so in slurm.gpu_memory."
        )


def _engines(
    config: Config, request: EngineRequest, layout: Layout, device_memory: int | None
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
    elif not layout.gpus:
        yield engine("ddp"), f"on CPUs each rank keeps {held}, so only {moving} move"
    elif not device_memory:
        yield engine("ddp"), "for now; the job chooses when it sees its GPUs"
    else:
        yield engine("ddp"), f"{held} fits one GPU, so only {moving} move"
        if layout.ranks_per_node > 1:
            yield (
                engine("fsdp", shard_within_node=True),
                f"{held} fits one node but not one GPU, so it is sharded within each node",
            )
        if layout.nodes > 1:
            yield engine("deepspeed"), f"{held} does not fit one node, so all nodes share it"
        # Never offload unasked: its host memory has to be requested before the job sees its GPUs.


def engine_name(engine: EngineRequest) -> str:
    name = f"zero{engine.zero_stage}" if engine.kind == "deepspeed" else engine.kind
    within = " within each node" if engine.shard_within_node else ""
    offload = " with offload" if engine.offload_parameters or engine.offload_optimizer else ""
    return name + within + offload
