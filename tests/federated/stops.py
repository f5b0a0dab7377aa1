"""Stops a federation at a chosen point."""

import signal
from dataclasses import dataclass

from launcher.distributed.control import Control
from launcher.runs.folder import RunFolder
from launcher.stages import worker
from tests.ranks import on_ranks
from tests.training.runs import use

WEIGHTS = "adapter_model.safetensors"


@dataclass
class StopsOnce(Control):
    """Is signalled as soon as something matches the pattern."""

    run: RunFolder | None = None
    pattern: str = ""

    def heartbeat(self):
        if self.training and any(self.run.path.glob(self.pattern)):
            self.stop_signal = signal.SIGTERM


def _until(world, run, patterns):
    saved = []
    for pattern in patterns:
        # Only the last rank gets the signal.
        signalled = world.rank == world.size - 1
        control = StopsOnce(run=run, pattern=pattern) if signalled else Control()
        assert not worker.train(run, world, control)
        saved.append(run.saved_step())
    return saved


def stop(run, *patterns, engine="ddp", ranks=1):
    use(run, engine)
    return on_ranks(ranks, _until, run, patterns)[0]


def written(run):
    return {
        path: path.stat().st_mtime_ns for path in run.rounds.path.glob(f"*/clients/*/{WEIGHTS}")
    }
