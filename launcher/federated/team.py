"""How ranks that work apart share the work, hear of a stop or a failure, and wait for each other.

All of it goes through the ranks' key-value store. In a collective, a rank that waits for a long
client could not show that it is alive, and would time out.
"""

import signal
import time
import uuid
from collections.abc import Callable

import torch.distributed as dist

from launcher.distributed.control import Control
from launcher.distributed.main_rank import on_main
from launcher.distributed.world import World
from launcher.errors import RunError


class Team:
    def __init__(self, world: World, control: Control, patience: float) -> None:
        """`patience` is for torchrun. Elsewhere the supervisor notices a hang long before."""
        assert dist.group.WORLD
        prefix = on_main(world, lambda: uuid.uuid4().hex)
        self._store = dist.PrefixStore(prefix, dist.group.WORLD.get_group_store())
        self._world, self._control, self._patience = world, control, patience

    def take(self, queue: str) -> int:
        """The next number, from 0, that no rank has had."""
        return self._store.add(f"queue {queue}", 1) - 1

    def heartbeat(self) -> None:
        """Say that this rank is at work, and pass on a stop signal."""
        self._control.heartbeat()
        self._store.add("heartbeats", 1)
        self.stop_requested()

    def stop_requested(self) -> bool:
        """Whether any rank got a stop signal. From then on, this one counts as signalled too."""
        if self._control.stop_signal:
            self._store.set("stop", str(int(self._control.stop_signal)))
        elif self._store.check(["stop"]):
            self._control.stop_signal = int(self._store.get("stop"))
        return bool(self._control.stop_signal)

    def fail(self, message: str) -> None:
        """Have all ranks save and stop as on a signal, so that the others lose no step."""
        self._store.set("failure", message)
        self._store.set("stop", str(int(signal.SIGTERM)))

    def raise_failure(self) -> None:
        """That of any rank, if there is one."""
        if self._store.check(["failure"]):
            raise RunError(self._store.get("failure").decode())

    def meet(self, place: str, meanwhile: Callable[[], object] = lambda: None) -> None:
        """Wait for all ranks. Only those that work can hang, so the others keep their heartbeat."""
        self.stop_requested()
        arrived = self._store.add(f"place {place}", 1)
        heartbeats, without_progress, pause = -1, 0.0, 0.001
        while arrived < self._world.size:
            time.sleep(pause := min(2 * pause, 0.2))
            self._control.heartbeat()
            self.stop_requested()
            meanwhile()
            # Not by the clock, which goes on while Slurm has the job suspended.
            before, heartbeats = heartbeats, self._store.add("heartbeats", 0)
            without_progress = without_progress + pause if heartbeats == before else 0
            if without_progress > self._patience:
                raise RunError(
                    f"The other ranks finished no step for {self._patience} s. If they are only "
                    "slow, raise train.hang_timeout. Submit again to resume."
                )
            arrived = self._store.add(f"place {place}", 0)
