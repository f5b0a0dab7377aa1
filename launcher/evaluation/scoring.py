"""Scoring models with training's own code: `python -m launcher.evaluation.scoring FOLDER...`.

Each folder holds a config and a plan, as a run's does. This is a process of its own
because the caller may be a rank of another group, and needs the GPU back afterwards.
"""

import gc
import os
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from launcher import events, imports
from launcher.cluster import environment, topology
from launcher.config.schema import Config
from launcher.runs import faults, warnings
from launcher.runs.folder import RunFolder

if TYPE_CHECKING:
    from launcher.distributed.world import World


def _alone(config: Config) -> "World":
    import torch.distributed as dist

    from launcher.distributed import connect, devices, network

    one = topology.planned(config).model_copy(update={"nodes": 1, "ranks_per_node": 1})
    device = devices.working_device(0, one)
    network.use(network.choose(one, config.slurm), network.LOOPBACK, config.slurm)
    return connect.join(0, one, device, dist.HashStore(), config.train.hang_timeout)


def main(folders: list[RunFolder]) -> int:
    if "SLURM_JOB_ID" in os.environ:  # a job that exits in its grace time is not requeued
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    environment.settle_in(1)
    with imports.quickly():
        from launcher.evaluation.scorer import score
    folder = folders[0]
    try:
        world = _alone(folder.config())
        for folder in folders:
            print(f"scoring the {folder.path.name} model", flush=True)
            # The caller emits these warnings again, for it knows whose they are.
            with events.listening(warnings.recorder(folder), alone=True):
                folder.write("scores", score(folder, world))
            gc.collect()  # one model at a time
    except Exception as error:
        folder.write("fault", faults.traced(error))
        return 1
    return 0


if __name__ == "__main__":
    code = main([RunFolder(Path(name)) for name in sys.argv[1:]])
    sys.stdout.flush()
    os._exit(code)
