"""Runs a function on several ranks. They are forked with torch imported, so they start at once."""

import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from multiprocessing import forkserver
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

import pytest

from launcher.runs.plan import Topology

PATIENCE = 200
"""Seconds for which a rank waits for the others."""

allowed = True
"""Whether the current test may start processes. conftest.py sets it for each test."""

real_gpus = 0
"""How many GPUs the tests may use. With none, they get simulated ones. conftest.py sets it."""

_SIMULATING = forkserver.ForkServer()
_SIMULATING.set_forkserver_preload(["tests.preload_simulated"])


class Killed(Exception):
    """A rank ended without a result."""


def context():
    _skip_unless_allowed()
    chosen = multiprocessing.get_context("forkserver")
    chosen.set_forkserver_preload(["tests.preload"])
    return chosen


def _skip_unless_allowed():
    if not allowed:
        pytest.skip("left out by --quick: the tests that start ranks or forked commands")


def _start(gpus, target, *args):
    if gpus and real_gpus:
        _skip_unless_allowed()
        process = multiprocessing.get_context("spawn").Process(target=target, args=args)
    else:
        process = context().Process(target=target, args=args)
    # multiprocessing knows of one server, and a process cannot gain the device after its start.
    connect = _SIMULATING.connect_to_new_process if gpus else forkserver.connect_to_new_process
    with mock.patch.object(forkserver, "connect_to_new_process", connect):
        process.start()
    return process


def gpu_ranks():
    """Two, or one on a machine with one real GPU."""
    return min(real_gpus or 2, 2)


def on_gpu(function, *args, timeout=240):
    """`function(*args)` in a process of its own that has a GPU, and no process group."""
    return _in_processes(1, True, timeout, _alone, function, args)[0]


def on_ranks(ranks, function, *args, nodes=1, gpus=False, timeout=240):
    """Each rank's `function(world, *args)`, or the first exception. Their output is printed."""
    topology = Topology(nodes=nodes, ranks_per_node=ranks // nodes, gpus=gpus)
    return _in_processes(ranks, gpus, timeout, _joined, topology, function, args)


def _in_processes(count, gpus, timeout, work, *args):
    with tempfile.TemporaryDirectory() as name:
        folder, processes = Path(name), []
        try:
            processes.extend(_start(gpus, _main, rank, folder, work, args) for rank in range(count))
            return _results(processes, folder, time.monotonic() + timeout)
        finally:
            for process in processes:
                process.kill()
                process.join()
            for log in sorted(folder.glob("*.log")):
                print(log.read_text(), end="")


def _results(processes, folder, deadline):
    results, running = {}, {process.sentinel: rank for rank, process in enumerate(processes)}
    while running:
        ended = wait(running, deadline - time.monotonic())
        if not ended:
            raise TimeoutError(f"ranks {list(running.values())} hang")
        rank = running.pop(ended[0])
        if not (folder / f"{rank}.result").exists():
            raise Killed(f"rank {rank}")
        results[rank] = pickle.loads((folder / f"{rank}.result").read_bytes())
        if isinstance(results[rank], Exception):
            raise results[rank]
    return [results[rank] for rank in sorted(results)]


def _main(rank, folder, work, args):
    log = os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    try:
        result = work(rank, folder, *args)
    except Exception as error:
        traceback.print_exc()
        result = error
    (folder / f"{rank}.result").write_bytes(pickle.dumps(result))
    sys.stdout.flush()
    os._exit(0)


def _alone(rank, folder, function, args):
    return function(*args)


def _joined(rank, folder, topology, function, args):
    import torch.distributed as dist

    from launcher.distributed import connect, devices

    os.environ.update(
        GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1", MASTER_PORT="0"
    )
    device = devices.working_device(rank, topology)
    store = dist.FileStore(str(folder / "store"), topology.ranks)
    result = function(connect.join(rank, topology, device, store, PATIENCE), *args)
    dist.barrier()
    return result
