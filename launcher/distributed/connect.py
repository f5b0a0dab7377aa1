"""Joining the ranks, and proving before anything is loaded that their collectives work."""

import os
import socket
from datetime import timedelta

import torch
import torch.distributed as dist

from launcher.compat.torch import set_default_timeout
from launcher.distributed.world import World
from launcher.errors import NodeError
from launcher.runs.plan import Topology


def join(
    rank: int, topology: Topology, device: torch.device, store: dist.Store | None, timeout: int
) -> World:
    """Without a store, the ranks meet where their launcher's variables say."""
    os.environ.update(
        RANK=str(rank),
        WORLD_SIZE=str(topology.ranks),
        LOCAL_WORLD_SIZE=str(topology.ranks_per_node),
    )
    # The groups that engines make later would give up after 10 or 30 minutes, whatever this one's.
    patience = timedelta(seconds=timeout)
    set_default_timeout(patience)
    dist.init_process_group(
        "nccl" if topology.gpus else "gloo",
        store=store,
        rank=rank,
        world_size=topology.ranks,
        timeout=patience,
        device_id=device if topology.gpus else None,
    )
    total = torch.tensor(rank + 1, device=device)
    dist.all_reduce(total)
    if total.item() != topology.ranks * (topology.ranks + 1) // 2:
        raise NodeError(f"an all-reduce gave a wrong sum on {socket.gethostname()}.")
    return World(rank, topology, device)
