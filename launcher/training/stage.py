"""The train stage of one rank: from a run folder to the result in it."""

import hashlib
import warnings
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from transformers.utils import logging

from launcher.checks.sizing import choose
from launcher.config.schema import Config, Train
from launcher.data.batches import total_steps
from launcher.data.cache import Prepared
from launcher.engines.engine import Engine
from launcher.errors import InputError, RunError
from launcher.federated.factors import freeze_random_factor
from launcher.federated.stage import federate
from launcher.models.full import Full
from launcher.models.loading import compute_dtype, load
from launcher.models.weights import Weights
from launcher.runs.folder import RunFolder, Setup
from launcher.runs.plan import Choice, EngineRequest, Plan
from launcher.tasks.choice import task_for
from launcher.training.adapter import AdapterLayout, publish
from launcher.training.checkpoints import Checkpoints, Progress
from launcher.training.control import Control
from launcher.training.loop import Loop
from launcher.training.main_rank import on_main, warn
from launcher.training.metrics import Metrics
from launcher.training.model import ModelLayout
from launcher.training.world import World


def train(run: RunFolder, world: World, control: Control) -> bool:
    """True once the result is there; False if a signal stopped the run, after it was saved."""
    if on_main(world, lambda: run.result.exists()):
        return True
    config, plan = run.config(), run.plan()
    data = Prepared(plan.data.cache)
    loop = build(run, config, plan, data, world, control)
    every_row = range(len(data.train)) if config.federated else None
    replace(loop, world=world).start(_start_file(run, config, plan), every_row)
    if config.federated:
        return federate(run, data, loop, world)
    progress = loop.checkpoints.resume()
    if progress.step > loop.steps:
        raise InputError(
            f"train: this run has done {progress.step} steps, more than the {loop.steps} asked for."
        )
    if progress.step and world.main:
        print(f"resuming after step {progress.step}", flush=True)
    control.training = True
    if not loop.run(progress):
        return False

    def finish() -> None:
        step = _result_step(loop.checkpoints, progress, config.train, world)
        contents, checkpoint = loop.checkpoints.contents, loop.checkpoints.folder(step)
        companions = data.tokenizer_folder, plan.model.path, data.stop_token_ids
        if isinstance(contents, ModelLayout):
            contents.publish(checkpoint, run.model, *companions, control.beat)
        else:
            publish(contents, checkpoint, run.adapter, *companions)

    on_main(world, finish)
    return True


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
    )
    on_main(world, lambda: run.write("setup", setup))
    if config.federated and choice.engine.kind == "ddp":
        world = world.alone()  # Each rank has the whole model, and trains clients of its own.

    model, weights = load(config, plan.model, plan.init_from, data.new_token_ids, world.device)
    control.beat()
    if config.federated and config.federated.aggregation == "ffa":
        freeze_random_factor(model, weights)
    if choice.activation_checkpointing:
        model.get_base_model().activation_checkpointing_enable()
    task = task_for(config, plan.model, model, dtype, world)
    layout = (
        ModelLayout.of(model, task.module, weights, plan.model.path)
        if isinstance(model, Full)
        else AdapterLayout.of(model, task.module, config.adapter.save_bin)
    )
    engine = start_engine(
        task.module, weights, choice.engine, config.train, plan.size.hidden, world
    )
    control.beat()
    task.module.eval()
    for warning in task.verify(engine.forward):
        warn(world, warning)
    return Loop(
        task=task,
        engine=engine,
        checkpoints=Checkpoints(run, layout, engine, config.train.keep_checkpoints, world, control),
        metrics=Metrics(run.metrics, setup.steps, writes=world.main),
        examples=data.train,
        held_out=data.eval,
        train=config.train,
        shuffle=config.data.shuffle,
        token_budget=choice.token_budget,
        scales_loss=dtype == torch.float16,
        world=world,
        control=control,
    )


def _start_file(run: RunFolder, config: Config, plan: Plan) -> Path:
    """Named after the untrained model and its data, which may change until a step is saved."""
    models = [model and model.fingerprint for model in (plan.model, plan.init_from)]
    settings = config.model_dump_json(include={"model": True, "adapter": True, "train": {"seed"}})
    name = hashlib.sha256(f"{models} {plan.data.cache.name} {settings}".encode()).hexdigest()
    return run.state / f"start-{name[:16]}.bin"


def _choose(config: Config, plan: Plan, longest: int, world: World, control: Control) -> Choice:
    memory = None
    if world.device.type == "cuda":
        total = torch.cuda.get_device_properties(world.device).total_memory
        smallest = torch.tensor(total, device=world.device)
        dist.all_reduce(smallest, dist.ReduceOp.MIN)
        memory = int(smallest)
    choice = on_main(world, lambda: choose(config, plan, world.layout, memory, longest))
    choice.token_budget = control.token_budget or choice.token_budget
    choice.activation_checkpointing |= control.activation_checkpointing
    return choice


def start_engine(
    module: nn.Module,
    weights: Weights,
    request: EngineRequest,
    train: Train,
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


def _result_step(checkpoints: Checkpoints, progress: Progress, train: Train, world: World) -> int:
    candidates = progress.best_first[:1] if train.keep_best else []
    if candidates:
        kept = checkpoints.run.checkpoint_steps()
        candidates += [step for step in progress.best_first[1:] if step in kept]
    manifest = checkpoints.first_intact(candidates or [progress.step])
    if manifest is None:
        raise RunError("The last checkpoint was damaged on its way to the disk. Submit again.")
    losses = progress.eval_losses
    if 0 in losses and losses[manifest.step] >= losses[0]:
        warn(
            world, f"the held-out loss did not fall: {losses[0]:.4f} to {losses[manifest.step]:.4f}"
        )
    if manifest.step != progress.step:
        print(f"the result is step {manifest.step}, which has the lowest eval_loss", flush=True)
    return manifest.step
