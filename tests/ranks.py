"""Runs a function on several ranks. They are forked with torch imported, so they start at once."""

import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import pytest

from launcher.runs.plan import Topology

PATIENCE = 200
"""Seconds for which a rank waits for the others."""

allowed = True
"""Whether the current test may start processes. conftest.py sets it for each test."""


class Killed(Exception):
    """A rank ended without a result."""


def context(gpus=False):
    if not allowed:
        pytest.skip("left out by --quick: the tests that start ranks or forked commands")
    chosen = multiprocessing.get_context("spawn" if gpus else "forkserver")
    chosen.set_forkserver_preload(["tests.preload"])
    return chosen


def on_ranks(ranks, function, *args, nodes=1, gpus=False, timeout=240):
    """Each rank's `function(world, *args)`, or the first exception. Their output is printed."""
    topology = Topology(nodes=nodes, ranks_per_node=ranks // nodes, gpus=gpus)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        processes = [
            context(gpus).Process(target=_rank, args=(rank, topology, folder, function, args))
            for rank in range(ranks)
        ]
        for process in processes:
            process.start()
        try:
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


def _rank(rank, topology, folder, function, args):
    import torch.distributed as dist

    from launcher.distributed import connect, devices

    log = os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ.update(
        GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1", MASTER_PORT="0"
    )
    try:
        device = devices.working_device(rank, topology)
        store = dist.FileStore(str(folder / "store"), topology.ranks)
        result = function(connect.join(rank, topology, device, store, PATIENCE), *args)
        dist.barrier()
    except Exception as error:
        traceback.print_exc()
        result = error
    (folder / f"{rank}.result").write_bytes(pickle.dumps(result))
    sys.stdout.flush()
    os._exit(0)
