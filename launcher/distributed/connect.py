"""Joining the ranks, and proving before anything is loaded that devices and network work."""

import os
import socket
import time
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist

from launcher.compat.torch import set_default_timeout
from launcher.distributed.world import World
from launcher.errors import NodeError, RunError
from launcher.runs.attempts import Address, Mailbox
from launcher.runs.plan import Topology

_LOOPBACK = "127.0.0.1"


def working_device(rank: int, topology: Topology) -> torch.device:
    if not topology.gpus:
        # Otherwise DeepSpeed and accelerate would take any GPU that they can see.
        os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")
        os.environ["LOCAL_RANK"] = str(rank % topology.ranks_per_node)
        return torch.device("cpu")
    visible = torch.cuda.device_count()
    bound = visible == 1 and {"SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND"} & os.environ.keys()
    index = 0 if bound else rank % topology.ranks_per_node
    if index >= visible:
        raise (NodeError if torch.version.cuda or torch.version.hip else RunError)(
            f"this job is to train on GPUs, but torch {torch.__version__} sees {visible} on "
            f"{socket.gethostname()}. Check that it is a CUDA build and that the driver is loaded "
            "(slurm.setup), or avoid the node with slurm.sbatch: {exclude: NODE}."
        )
    os.environ["LOCAL_RANK"] = str(index)
    device = torch.device("cuda", index)
    torch.cuda.set_device(device)
    ones = torch.ones(64, 64, device=device)
    if (ones @ ones).mean().item() != 64:
        raise NodeError(f"GPU {index} of {socket.gethostname()} multiplies wrongly.")
    return device


def meet(
    rank: int, topology: Topology, mailbox: Mailbox, first_node: str, timeout: int
) -> dist.Store:
    """Rank 0 listens on a port that the kernel chooses, so that two jobs never clash."""
    patience = timedelta(seconds=timeout)
    host = _LOOPBACK if topology.nodes == 1 else first_node
    if rank == 0:
        listener = socket.create_server((_LOOPBACK if topology.nodes == 1 else "", 0), backlog=4096)
        port = listener.getsockname()[1]
        store = dist.TCPStore(
            _LOOPBACK,
            port,
            topology.ranks,
            is_master=True,
            timeout=patience,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        mailbox.post("address", 0, Address(host=host, port=port))
    else:
        while (address := mailbox.address()) is None:
            time.sleep(0.1)
        port = address.port
        store = dist.TCPStore(socket.gethostbyname(host), port, topology.ranks, timeout=patience)
    os.environ.update(MASTER_ADDR=host, MASTER_PORT=str(port))
    return store


def use_interface_towards(node: str | None) -> None:
    """gloo would bind what the host name resolves to, which on many systems is the loopback."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((node or _LOOPBACK, 9))  # sends nothing: it only picks the route
        own = probe.getsockname()[0]
    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == own for address in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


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
