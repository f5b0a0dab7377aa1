"""One rank of an attempt: `python -m launcher.stages.rank RUN ATTEMPT`.

It reports to its supervisor through the attempt's mailbox, and never exits the ordinary way,
because tearing down a process group whose peers are gone may not return.
"""

import contextlib
import faulthandler
import os
import resource
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, NoReturn

from launcher import imports
from launcher.cluster import environment, standby
from launcher.cluster.ranks import DUMP_STACKS, HEARD, STOP
from launcher.cluster.watch import heartbeat_interval
from launcher.compat import needless
from launcher.distributed import network
from launcher.distributed.control import Control
from launcher.errors import InputError, RunError
from launcher.runs import faults, pausing, reserve
from launcher.runs.attempts import Mailbox
from launcher.runs.folder import RunFolder
from launcher.runs.plan import Topology
from launcher.runs.records import Fault, Heartbeat
from launcher.stages.signals import on_stop_signals

if TYPE_CHECKING:
    from launcher.distributed.world import World

STOPPED_WHILE_LOADING = 75


class _Control(Control):
    on_resumed: Callable[[], None] | None = None
    """Called once, after the checkpoint is loaded and before another is saved."""

    def heartbeat(self) -> None:
        super().heartbeat()
        if self.training and (call := self.on_resumed):
            self.on_resumed = None
            call()


class Rank:
    def __init__(self, run: RunFolder, attempt: int, rank: int) -> None:
        self.run, self.rank = run, rank
        self.config = run.config()
        self.mailbox = Mailbox.of(run, attempt)
        self.attempt = self.mailbox.attempt()
        self.control = _Control.of(self.attempt)
        self.control.on_resumed = self._correct_start if rank == 0 else None
        self.heartbeat = Heartbeat(pid=os.getpid(), phase="starting", progress=0, counter=0)

    def main(self) -> NoReturn:
        on_stop_signals(self.request_stop)
        faulthandler.enable()
        faulthandler.register(DUMP_STACKS)
        threading.Thread(target=self._keep_heartbeat, daemon=True).start()
        threading.Thread(target=_await_stop, args=[_take_input()], daemon=True).start()
        with self.reporting():
            environment.settle_in(self.attempt.layout.ranks_per_node)
            self.train(self._connect())
        self.exit(0)

    def train(self, world: "World") -> None:
        with imports.quickly():
            needless.import_transformers()
            from launcher.stages.worker import train

        if train(self.run, world, self.control):
            return
        if self.control.stop_signal:
            self._report_stop()
        elif world.main and (paused := pausing.reached(self.run)):
            self._report(paused)

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            fault = faults.from_exception(error)
            fault.reached = self.control.reached if fault.kind == "memory" else None
            if fault.kind == "memory" and self.heartbeat.phase != "connected":
                fault.kind = "node"  # nothing is loaded yet, so something else fills the device
            self._report(fault)
            try:
                if isinstance(error, InputError | RunError):
                    print(f"error: {error}", file=sys.stderr)
                else:
                    traceback.print_exc()
            finally:
                self.exit(1)

    def exit(self, code: int) -> NoReturn:
        with contextlib.suppress(OSError, RuntimeError):
            sys.stdout.flush()
        os._exit(code)

    def _correct_start(self) -> None:
        """The supervisor counted checkpoints that have since turned out to be damaged."""
        if (step := self.run.saved_step()) < self.attempt.from_step:
            record = self.run.record("train")
            record.attempts[-1].from_step = step
            self.run.write("train", record)

    def _connect(self) -> "World":
        with imports.quickly():
            from launcher.distributed import connect, devices, rendezvous

        topology = self.attempt.layout
        alarm = threading.Timer(self.config.engine.connect_timeout, self._give_up_connecting)
        alarm.daemon = True
        alarm.start()
        # The alarm and the supervisor name the node at fault, so they must ring before torch does.
        patience = 2 * max(self.config.engine.connect_timeout, self.config.train.hang_timeout, 1800)
        device = devices.working_device(self.rank, topology)
        self.heartbeat.phase = "connecting"
        self._post_heartbeat()
        met_before = self.attempt.from_step > 0
        store = rendezvous.meet(
            self.rank, topology, self.mailbox, self.config.slurm, patience, met_before
        )
        world = connect.join(self.rank, topology, device, store, patience)
        alarm.cancel()
        self.heartbeat.phase = "connected"
        return world

    def _give_up_connecting(self) -> NoReturn:
        ready = {
            rank
            for rank, heartbeat in self.mailbox.heartbeats().items()
            if heartbeat.phase != "starting"
        }
        late = [rank for rank in range(self.attempt.layout.ranks) if rank not in ready]
        limit = f"{self.config.engine.connect_timeout} s (engine.connect_timeout)"
        if late:
            message = f"it did not start, or did not finish checking its device, within {limit}"
            advice = "If it is always this node, avoid it with slurm.sbatch: {exclude: NODE}."
        else:
            message = f"no all-reduce between {', '.join(self.attempt.nodes)} within {limit}"
            advice = f"Name the network to use in slurm.interface. {network.describe()}"
        self._report(Fault(kind="node", message=message, advice=advice), blamed=late[:1])
        self.exit(1)

    def request_stop(self, number: int, _: FrameType | None) -> None:
        self.control.stop_signal = number
        if not self.control.training:
            self._report_stop()
            self.exit(STOPPED_WHILE_LOADING)

    def _report_stop(self) -> None:
        name = signal.Signals(self.control.stop_signal).name
        self._report(Fault(kind="stop", message=f"received {name}"))

    def _report(self, fault: Fault, blamed: list[int] | None = None) -> None:
        fault.rank = blamed[0] if blamed else self.rank
        fault.node = self.attempt.node_of(fault.rank)
        reserve.release(self.run)
        with contextlib.suppress(OSError):  # the disk may be what failed
            self.mailbox.post("fault", self.rank, fault)

    def _keep_heartbeat(self) -> None:
        pages = 0
        while True:
            self.heartbeat.counter += 1
            usage = resource.getrusage(resource.RUSAGE_SELF)
            before, pages = pages, usage.ru_minflt + usage.ru_majflt
            # Connecting has a limit of its own. The libraries report no progress while they load,
            # but loading touches new memory all the time, which a stuck collective does not.
            loading = not self.control.training and pages - before > 32
            if loading or self.heartbeat.phase != "connected":
                self.control.heartbeat()
            self._post_heartbeat()
            time.sleep(heartbeat_interval(self.config.train.hang_timeout))

    def _post_heartbeat(self) -> None:
        self.heartbeat.progress = self.control.progress
        with contextlib.suppress(OSError):
            self.mailbox.post("heartbeat", self.rank, self.heartbeat)


def _take_input() -> int:
    """The supervisor's words, which users' code must neither read nor wait for."""
    own, nothing = os.dup(0), os.open(os.devnull, os.O_RDONLY)
    os.dup2(nothing, 0)
    os.close(nothing)
    return own


def _await_stop(supervisor: int) -> None:
    with contextlib.suppress(OSError):
        if os.read(supervisor, len(STOP)) == STOP:
            os.write(1, f"{HEARD}\n".encode())
            os.kill(os.getpid(), signal.SIGUSR2)


def _stand_by(topology: Topology) -> list[str]:
    """Import what training needs, without taking a GPU, and wait to be given a run."""
    environment.settle_in(topology.ranks_per_node)
    with imports.quickly():
        from launcher.distributed import devices

        devices.limit_visible(topology)
        needless.import_transformers()
        import_module("launcher.stages.worker")
    return standby.await_arguments()


if __name__ == "__main__":
    if sys.argv[1] == standby.OPTION:
        sys.argv[1:] = _stand_by(Topology.model_validate_json(sys.argv[2]))
    own_rank = int(os.environ.get("RANK") or os.environ["SLURM_PROCID"])
    Rank(RunFolder(Path(sys.argv[1])), int(sys.argv[2]), own_rank).main()
