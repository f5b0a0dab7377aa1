"""The checks of ranks that have met: their devices, and how fast they exchange tensors."""

import os
import time
from collections import Counter
from statistics import median
from typing import Any

import torch
import torch.distributed as dist

from launcher.cluster.topology import idle_gpus
from launcher.config.fields import format_size
from launcher.distributed.world import World
from launcher.doctor import turns
from launcher.doctor.folder import Scratch
from launcher.doctor.report import Diagnosis, failed, listed, ok, warning
from launcher.errors import NodeError
from launcher.runs.records import Attempt

_BYTES = {"cuda": 2**28, "cpu": 2**24}
_REPEATS = 5
_SLOW = 2e9
"""Bytes per second. Every fabric that joins GPU nodes is faster, and 10 Gbit Ethernet is not."""


def examine(scratch: Scratch, world: World, attempt: Attempt) -> None:
    turns.take(scratch, world, "devices", lambda: _devices(world, attempt))
    turns.take(scratch, world, "rendezvous", lambda: _rendezvous(world))
    turns.take(scratch, world, "all-reduce", lambda: _all_reduce(world))


def _devices(world: World, attempt: Attempt) -> Diagnosis:
    if not world.topology.gpus:
        if idle := idle_gpus(world.topology):
            return warning("devices", "No GPUs are used.", idle[0].upper() + idle[1:])
        threads = torch.get_num_threads()
        return ok("devices", f"No GPUs are used. A rank computes on {threads} of the CPUs.")
    found = torch.cuda.get_device_properties(world.device)
    own = {
        "rank": world.rank,
        "node": attempt.node_of(world.rank),
        "gpu": f"{found.name} ({format_size(found.total_memory)})",
        "id": f"{found.uuid} {getattr(found, 'pci_bus_id', '')}".strip(),
        "index": world.device.index,
        "visible": torch.cuda.device_count(),
    }
    ranks: list[Any] = [None] * world.size
    dist.all_gather_object(ranks, own)
    return binding(ranks)


def binding(ranks: list[dict[str, Any]]) -> Diagnosis:
    users = Counter((rank["node"], rank["id"]) for rank in ranks)
    if crowded := [node for (node, _), count in users.items() if count > 1]:
        return failed(
            "devices",
            f"On {listed(dict.fromkeys(crowded))}, several ranks have the same GPU.",
            "Remove options that bind GPUs from slurm.srun, and CUDA_VISIBLE_DEVICES from "
            "slurm.setup and slurm.env.",
            ranks=ranks,
        )
    kinds = Counter(rank["gpu"] for rank in ranks)
    message = f"{listed(f'{count} x {kind}' for kind, count in kinds.items())}, one for each rank."
    if len(kinds) > 1:
        fix = "The slowest sets the pace. Ask for one kind with slurm.gpu_type or slurm.constraint."
        return warning("devices", message, fix, ranks=ranks)
    return ok("devices", message, ranks=ranks)


def _rendezvous(world: World) -> Diagnosis:
    backend, address = str(dist.get_backend()), os.environ.get("MASTER_ADDR")
    interface = os.environ.get(f"{backend.upper()}_SOCKET_IFNAME")
    who = f"{world.size} ranks met" if world.size > 1 else "The one rank listens"
    over = f" on {interface}" if interface else ""
    message = f"{who} at {address}, with {backend}{over}."
    return ok("rendezvous", message, backend=backend, address=address, interface=interface)


def _all_reduce(world: World) -> Diagnosis:
    if world.size == 1:
        return ok("all-reduce", "One rank has nothing to exchange.")
    size, seconds = _BYTES[world.device.type], []
    tensor = torch.empty(size // 4, dtype=torch.float32, device=world.device)
    for _ in range(1 + _REPEATS):
        tensor.fill_(world.rank + 1)
        dist.barrier()
        started = time.perf_counter()
        dist.all_reduce(tensor)
        tensor[0].item()  # It waits for the GPU.
        seconds.append(time.perf_counter() - started)
        if not (tensor == world.size * (world.size + 1) // 2).all():
            raise NodeError("an all-reduce gave a wrong sum.")
    # The bus bandwidth of nccl-tests, which does not depend on the number of ranks.
    rate = 2 * (world.size - 1) / world.size * size / median(seconds[1:])
    nodes = world.topology.nodes
    between = f"{nodes} nodes" if nodes > 1 else f"the {world.size} ranks of one node"
    message = f"{rate / 1e9:.2f} GB/s between {between}, on {format_size(size)}."
    if world.topology.gpus and nodes > 1 and rate < _SLOW:
        fix = (
            "NCCL may be using Ethernet in place of the fabric. NCCL_DEBUG=INFO under slurm.env "
            "shows which. Set slurm.interface, and load the site's NCCL plugin in slurm.setup."
        )
        return warning("all-reduce", message, fix, bytes_per_second=rate)
    return ok("all-reduce", message, bytes_per_second=rate)
