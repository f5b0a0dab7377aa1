"""The train stage of one rank: from a run folder to the result in it."""

import hashlib
from dataclasses import replace
from functools import partial
from pathlib import Path

from launcher import events
from launcher.cluster.topology import idle_gpus
from launcher.config.schema import Config, TrainConfig
from launcher.data import mined
from launcher.data.batches import with_steps_to_choose_from
from launcher.data.cache import Prepared
from launcher.distributed.control import Control
from launcher.distributed.main_rank import on_main, warn
from launcher.distributed.world import World
from launcher.errors import InputError, RunError
from launcher.federated.stage import federate
from launcher.runs import card, length, warnings
from launcher.runs.delivery import Delivery
from launcher.runs.exhibits import ExhibitRecorder
from launcher.runs.folder import RunFolder
from launcher.runs.plan import Plan
from launcher.runs.queries import QueryRecorder
from launcher.stages.replacement import deliver
from launcher.training.adapter import WEIGHTS
from launcher.training.assembly import build
from launcher.training.callbacks import Callbacks
from launcher.training.checkpoint_files import CheckpointRecord
from launcher.training.checkpoints import Checkpoints, TrainState
from launcher.training.failures import no_gradient
from launcher.training.model import ModelFormat
from launcher.training.stopping import StopRules


def train(run: RunFolder, world: World, control: Control) -> bool:
    """True once the result is there; False if a signal or a pause stopped the run, once saved."""
    if on_main(world, lambda: length.is_trained(run)):
        return True
    config = run.config()
    callbacks = Callbacks() if config.callbacks else None
    listeners = filter(None, [warnings.recorder(run), callbacks] if world.main else [])
    with events.listening(*listeners):
        if world.main and (idle := idle_gpus(world.topology)):
            events.warn(idle)
        if callbacks:
            on_main(world, lambda: callbacks.load(config))
        return _train(run, config, world, control, callbacks)


def _train(
    run: RunFolder, config: Config, world: World, control: Control, callbacks: Callbacks | None
) -> bool:
    plan = run.plan()
    data = Prepared(mined.tokens(run, config, plan))
    loop = build(run, config, plan, data, world, control)
    every_row = range(len(data.train)) if config.federated else None
    replace(loop, world=world).start(_start_file(run, config, plan), every_row)
    if config.federated:
        return federate(run, data, loop, world, partial(deliver, run, None))
    loop.callbacks = callbacks
    loop.on_exhibit = ExhibitRecorder(run, [data.folder / "ids.bin"])
    if data.eval and (metric := config.task.query_metric):
        numbers = data.eval.numbers(range(len(data.eval))).tolist()
        loop.on_queries = QueryRecorder(run, metric, data.folder, numbers)
    if plan.defaults > 1:  # A run of the first release stays as it began.
        loop.train = with_steps_to_choose_from(config.train, loop.steps)
    loop.rules = on_main(world, lambda: StopRules.read(run, config.train.early_stopping))
    progress = loop.checkpoints.resume(config.train.keep_best, bool(callbacks))
    if progress.step <= loop.rules.extended_at:
        progress.stopped_by = None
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
        record = _result(loop.checkpoints, progress, config.train, world)
        made = Delivery(step=record.step, last_step=progress.step, ended_by=loop.ended_by(progress))
        if made.early_end:
            print(made.early_end, flush=True)
        contents, checkpoint = loop.checkpoints.contents, loop.checkpoints.folder(record.step)
        companions = data.tokenizer_folder, card.of_run(run, record.step), data.stop_token_ids

        def publish(target: Path) -> None:
            if isinstance(contents, ModelFormat):
                contents.publish(checkpoint, target, *companions, control.heartbeat)
            else:
                contents.publish(checkpoint, record.sha256[WEIGHTS], target, *companions)

        deliver(run, made, publish)
        events.emit(events.Finished(step=progress.step, path=run.result))

    on_main(world, finish)
    loop.call_back(progress)
    return True


def _start_file(run: RunFolder, config: Config, plan: Plan) -> Path:
    """Named after the untrained model and its data, which may change until a step is saved."""
    models = [model and model.fingerprint for model in (plan.model, plan.init_from)]
    settings = config.model_dump_json(include={"model": True, "adapter": True, "train": {"seed"}})
    name = hashlib.sha256(f"{models} {plan.data.cache.name} {settings}".encode()).hexdigest()
    return run.state / f"start-{name[:16]}.bin"


def _result(
    checkpoints: Checkpoints, progress: TrainState, train: TrainConfig, world: World
) -> CheckpointRecord:
    step = progress.result_step(train.keep_best)
    record = checkpoints.intact(step)
    if record is None and step == progress.step:
        raise RunError("The last checkpoint was damaged on its way to the disk. Submit again.")
    if record is None:
        raise RunError(
            f"Step {step} has the lowest eval_loss, but {checkpoints.folder(step)} is damaged or "
            "gone. Restore it. Or, to train that step anew, move the later checkpoints out of "
            "their folder. Then submit again."
        )
    if not checkpoints.had_gradient(step):
        raise no_gradient("model" if isinstance(checkpoints.contents, ModelFormat) else "adapter")
    losses = progress.eval_losses
    if 0 in losses and losses[step] >= losses[0]:
        warn(world, f"the held-out loss did not fall: {losses[0]:.4f} to {losses[step]:.4f}")
    if step != progress.step:
        print(f"the result is step {step}, which has the lowest eval_loss", flush=True)
    return record
