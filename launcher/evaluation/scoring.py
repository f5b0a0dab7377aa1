"""Scoring models with training's own code: `python -m launcher.evaluation.scoring FOLDER...`.

Each folder holds a config and a plan, as a run's does. The model is built as for training and
evaluated once, so a task's metrics are whatever it reports during training. This is a process of
its own because the caller may be a rank of another group, and needs the GPU back afterwards.
"""

import gc
import json
import os
import signal
import sys
import traceback
import zlib
from pathlib import Path
from typing import TYPE_CHECKING

from launcher import imports
from launcher.cluster import environment, layout
from launcher.config.schema import Config
from launcher.config.series import Evaluate
from launcher.errors import InputError, RunError
from launcher.evaluation import needs
from launcher.evaluation.results import Scores
from launcher.runs import faults
from launcher.runs.folder import RunFolder
from launcher.runs.plan import Plan

if TYPE_CHECKING:
    from launcher.data.cache import Prepared
    from launcher.training.world import World


def _score(folder: RunFolder, world: "World") -> Scores:
    import torch

    from launcher.data.cache import row_ends
    from launcher.evaluation.answers import answer
    from launcher.training.assembly import build
    from launcher.training.checkpoints import Progress
    from launcher.training.control import Control

    config, plan = folder.config(), folder.plan()
    gpu = torch.cuda.get_device_properties(world.device) if world.layout.gpus else None
    plan.engine = needs.engine(config, plan, gpu.total_memory if gpu else None)
    data = _prepared(config, plan)
    assert data.eval is not None
    start = folder.path.with_name(f"start-{zlib.crc32(data.eval.lengths.tobytes())}")
    if not start.exists() and any(start.parent.glob("start-*")):
        raise InputError("its rows are tokenized unlike the base's, which is their reference.")
    loop = build(folder, config, plan, data, world, Control())
    # What a task notes of the untrained model, as DPO does its reference, is noted of the base.
    loop.start(start, trained=[])
    loop.evaluate(Progress())
    line = json.loads(folder.metrics.read_bytes().splitlines()[-1])
    everything = range(len(data.eval))
    scores = Scores(
        metrics={key[5:]: value for key, value in line.items() if key.startswith("eval_")},
        rows=data.eval.rows["hash"][row_ends(data.eval.rows)].tolist(),
        cut=bool(data.eval.lengths.max() >= config.data.max_length),
        count=loop.task.count(data.eval, everything),
    )
    settings = config.evaluate or Evaluate()
    if config.task.type == "sft" and settings.generate:
        if plan.engine.offload_parameters:
            print("warning: the base does not fit one GPU, so no answers are generated")
            return scores
        # The marks of the trained tokens are what tells a prompt from its answer.
        marked = config.data.model_copy(update={"train_on_prompt": False})
        data = _prepared(config.model_copy(update={"data": marked}), plan)
        scores.answers = answer(loop.task.module, data, settings, world.device)
        if scores.answers:
            right = sum(one.right for one in scores.answers)
            scores.metrics["exact_match"] = right / len(scores.answers)
    return scores


def _prepared(config: Config, plan: Plan) -> "Prepared":
    from launcher.data import cache_key
    from launcher.data.prepare import prepare

    return prepare(config, plan.model, cache_key.pin(config, plan.model, plan.data))


def _alone(config: Config) -> "World":
    import torch.distributed as dist

    from launcher.cluster import connect

    one = layout.planned(config).model_copy(update={"nodes": 1, "ranks_per_node": 1})
    device = connect.working_device(0, one)
    connect.use_interface_towards(None)
    return connect.join(0, one, device, dist.HashStore(), config.train.hang_timeout)


def main(folders: list[RunFolder]) -> int:
    if "SLURM_JOB_ID" in os.environ:  # a job that exits in its grace time is not requeued
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    environment.settle_in(1)
    with imports.quickly():
        import launcher.training.assembly  # noqa: F401
    folder = folders[0]
    try:
        world = _alone(folder.config())
        for folder in folders:
            print(f"scoring the {folder.path.name} model", flush=True)
            folder.write("scores", _score(folder, world))
            gc.collect()  # one model at a time
    except Exception as error:
        if not isinstance(error, InputError | RunError):
            traceback.print_exc()
        folder.write("fault", faults.from_exception(error))
        return 1
    return 0


if __name__ == "__main__":
    code = main([RunFolder(Path(name)) for name in sys.argv[1:]])
    sys.stdout.flush()
    os._exit(code)
