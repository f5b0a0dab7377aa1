"""Puts a run's model, task and engine together into a loop."""

import warnings
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from transformers.utils import logging

from launcher.artifacts import quantization
from launcher.config.engine_request import EngineRequest
from launcher.config.schema import Config, TrainConfig
from launcher.data.batches import total_steps
from launcher.data.cache import Prepared
from launcher.distributed.control import Control
from launcher.distributed.main_rank import on_main, warn
from launcher.distributed.world import World
from launcher.engines.engine import Engine
from launcher.models.adapters import freeze_random_factor
from launcher.models.base import compute_dtype
from launcher.models.batcher import attention_of
from launcher.models.experts import expert_warnings, grouping_warnings
from launcher.models.full import Full
from launcher.models.kernels import compiler
from launcher.models.loading import load
from launcher.models.weights import Weights
from launcher.runs.folder import RunFolder, Setup
from launcher.runs.plan import Plan, Strategy
from launcher.sizing.memory import expected_peak
from launcher.sizing.strategy import choose, repeated
from launcher.tasks.choice import task_for
from launcher.training import metrics
from launcher.training.activations import follow_passes, limit_activations
from launcher.training.adapter import AdapterFormat, restore_frozen
from launcher.training.checkpoints import Checkpoints
from launcher.training.kernels import RunKernels, compiles
from launcher.training.loop import Loop
from launcher.training.model import ModelFormat
from launcher.training.utilization import FlopMeter


def build(
    run: RunFolder, config: Config, plan: Plan, data: Prepared, world: World, control: Control
) -> Loop:
    """Load the model, and put it under the task and the engine."""
    logging.disable_progress_bar()
    # DeepSpeed sets this off at every layer of every step.
    warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated", FutureWarning)
    dtype = compute_dtype(config, world.device)
    longest = data.longest
    choice = _choose(config, plan, longest, world, control)
    setup = Setup(
        steps=total_steps(config.train, len(data.train)),
        ranks=world.size,
        dtype=str(dtype).removeprefix("torch."),
        longest_example=longest,
        choice=choice,
        estimated_memory=expected_peak(config, plan.size, world.topology, choice, longest),
        dequantized=quantization.stored_as(plan.model.path) in quantization.DEQUANTIZED,
    )
    everyone = world
    on_main(everyone, lambda: run.write("setup", setup))
    kernels = RunKernels(run, world, control, compiles(config, plan.size, data.train, world))
    if config.federated and not config.federated.is_pooled and choice.engine.kind == "ddp":
        world = world.alone()  # Each rank has the whole model, and trains clients of its own.

    model, weights = load(
        config,
        plan.model,
        plan.init_from,
        data.new_token_ids,
        world.device,
        plan.end_tokens,
        plan.targets,
    )
    control.heartbeat()
    if config.federated and config.federated.aggregation == "ffa":
        freeze_random_factor(model, weights)
        restore_frozen(model, run.rounds.adapter(0), run.saved_step())
    kernels.install(model, config)
    limit_activations(model.get_base_model(), choice, world.device, partial(warn, world))
    follow_passes(model.get_base_model(), control, world.device)
    for warning in expert_warnings(model) + grouping_warnings(model, world.device):
        warn(world, warning)
    task = task_for(config, plan, data, model, dtype, world)
    meter = FlopMeter.of(model, task.module, dtype, world.device)
    contents = (
        ModelFormat.of(model, task.module, weights, plan.model.path)
        if isinstance(model, Full)
        else AdapterFormat.of(
            model, task.module, config.adapter.save_bin, config.adapter.peft_options
        )
    )
    engine = start_engine(
        task.module, weights, choice.engine, config.train, plan.size.hidden, world
    )
    control.heartbeat()
    task.module.eval()
    attention = attention_of(model.get_base_model())
    if "attention" not in config.engine.kernel_names:
        attention.fused = ()
    for warning in task.verify(engine.forward) + attention.notes:  # `verify` fills those.
        warn(world, warning)
    setup.kernels = kernels.admit(task, engine, data.train)
    setup.attention = attention.names
    setup.batching, setup.compiled = task.batching, bool(setup.kernels) and compiler.is_on()
    on_main(everyone, lambda: run.write("setup", setup))
    if everyone.main:
        print(f"batching: {task.batching}", flush=True)
        print(f"kernels: {_described(setup)}", flush=True)
    return Loop(
        task=task,
        engine=engine,
        checkpoints=Checkpoints(
            run, contents, engine, config.train.keep_checkpoints, world, control
        ),
        listeners=metrics.writers(world, run.metrics, setup.steps),
        examples=data.train,
        held_out=data.eval,
        train=config.train,
        shuffle=config.data.shuffle,
        token_budget=choice.token_budget,
        scales_loss=dtype == torch.float16,
        world=world,
        control=control,
        meter=meter,
    )


def _described(setup: Setup) -> str:
    fused = ", ".join(setup.kernels or ["none"]) + " (compiled)" * setup.compiled
    return fused + f"; attention: {', '.join(setup.attention)}" * bool(setup.attention)


def _choose(config: Config, plan: Plan, longest: int, world: World, control: Control) -> Strategy:
    memory = None
    if world.device.type == "cuda":
        total = torch.cuda.get_device_properties(world.device).total_memory
        smallest = torch.tensor(total, device=world.device)
        dist.all_reduce(smallest, dist.ReduceOp.MIN)
        memory = int(smallest)
    choice = on_main(
        world, partial(choose, config, plan, world.topology, memory, longest, running=True)
    )
    return repeated(config, plan, world.topology, choice, control)


def start_engine(
    module: nn.Module,
    weights: Weights,
    request: EngineRequest,
    train: TrainConfig,
    hidden: int,
    world: World,
) -> Engine:
    """Each is imported only if chosen, because that takes seconds."""
    if request.kind == "ddp":
        from launcher.engines.ddp import Ddp

        return Ddp(module, weights, train, world)
    if request.kind == "fsdp":
        from launcher.engines.fsdp import Fsdp

        return Fsdp(module, weights, request, train, world)
    from launcher.engines.zero import Zero

    return Zero(module, weights, request, train, world, hidden)
