"""`run` as the program of torchrun or `accelerate launch`, which have started the ranks already.

There is no supervisor here: rank 0 keeps the records, and retries are the launcher's own affair.
"""

import contextlib
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from launcher.cluster import environment
from launcher.cluster.topology import launched
from launcher.config.loading import Loaded
from launcher.runs import length
from launcher.runs.attempts import Mailbox
from launcher.runs.folder import RunFolder
from launcher.runs.records import Attempt, Fault
from launcher.stages import claim, execute, own_job, submission
from launcher.stages.rank import Rank
from launcher.stages.signals import Received, on_stop_signals
from launcher.stages.train import StageOutcome, begin_attempt, end_attempt

if TYPE_CHECKING:
    from launcher.checks.report import CheckReport
    from launcher.distributed.world import World


def is_launched() -> bool:
    return {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()


def serve(loaded: Loaded, restart: bool, show: Callable[["CheckReport"], None]) -> bool:
    """Do this rank's part. True on rank 0, which is to report the result."""
    topology, rank = launched(loaded.config), int(os.environ["RANK"])
    environment.settle_in(topology.ranks_per_node, offline=rank > 0)
    import torch.distributed as dist

    from launcher.distributed import connect, devices, rendezvous

    device = devices.working_device(rank, topology)
    rendezvous.follow_launcher(topology, loaded.config.slurm)
    world = connect.join(rank, topology, device, None, loaded.config.train.hang_timeout)
    hosts = [""] * world.size
    dist.all_gather_object(hosts, socket.gethostname())
    run = RunFolder(loaded.config.output)
    if rank > 0:
        if number := _announced(None):
            _train(run, number, world)
        return False

    job = os.environ.get("SLURM_JOB_ID")
    restart = restart and not int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
    with contextlib.ExitStack() as held:
        if not own_job.is_requeued(run):
            show(report := claim.checked(loaded, restart, topology))
            held.enter_context(submission.taken_on(loaded, report, restart, job, []))

        def train() -> StageOutcome:
            attempt = begin_attempt(run, topology, hosts[:: topology.ranks_per_node], job)
            _announced(attempt.number)
            _train(run, attempt.number, world)
            fault = _fault(run, attempt)
            return end_attempt(run, fault, Received([])) or StageOutcome("failed", fault)

        if run.record("train").state == "completed":
            _announced(0)
        execute.foreground(run, train, job, steps=False)
    return True


def _announced(attempt: int | None) -> int | None:
    import torch.distributed as dist

    box = [attempt]
    dist.broadcast_object_list(box)
    return box[0]


def _train(run: RunFolder, attempt: int, world: "World") -> None:
    import torch.distributed as dist

    rank = Rank(run, attempt, world.rank)
    rank.heartbeat.phase = "connected"
    on_stop_signals(rank.request_stop)
    if world.main:
        threading.Thread(target=_await_cancel, args=[run, rank], daemon=True).start()
    log = run.rank_log(attempt, world.rank).open("a", buffering=1)
    with log, contextlib.redirect_stdout(log), rank.reporting():
        rank.train(world)
        dist.barrier()
    _let_go_of_the_model(world)


def _let_go_of_the_model(world: "World") -> None:
    """The later stages start processes on rank 0's GPU."""
    from launcher.distributed import devices
    from launcher.models.kernels import compiler

    compiler.turn(False)  # Its observer knows the model's modules.
    devices.release(world.device)


def _await_cancel(run: RunFolder, rank: Rank) -> None:
    while not run.is_cancelled():
        time.sleep(2)
    rank.control.stop_signal = signal.SIGTERM


def _fault(run: RunFolder, attempt: Attempt) -> Fault | None:
    if length.is_trained(run):
        return None
    return next(
        iter(Mailbox.of(run, attempt.number).faults()), Fault(kind="stop", message="stopped")
    )
