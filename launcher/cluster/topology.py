"""How many ranks there are, and whether they have GPUs."""

import os
import re
import socket

from launcher.cluster import slurm
from launcher.cluster.gpus import of_tasks, present, usable
from launcher.config.fields import format_size
from launcher.config.schema import Config
from launcher.errors import InputError
from launcher.runs.plan import Topology


def planned(config: Config) -> Topology:
    """The topology that `submit` gives this config."""
    if config.slurm:
        return _topology(config, config.slurm.nodes, config.slurm.gpus_per_node)
    return _topology(config, 1, usable())


def allocated(config: Config) -> Topology:
    """The topology in the Slurm allocation that this process runs in."""
    job = slurm.own_job(os.environ["SLURM_JOB_ID"])
    if job is None or job.state != "RUNNING":
        raise InputError(f"Slurm job {os.environ['SLURM_JOB_ID']} (SLURM_JOB_ID) is not running.")
    nodes = int(os.environ["SLURM_JOB_NUM_NODES"])
    # The shell of salloc may be on the login node, which is not told what a node has.
    in_all = int(os.environ.get("SLURM_GPUS", "0").rpartition(":")[2])
    gpus = int(os.environ.get("SLURM_GPUS_ON_NODE", 0))
    gpus = gpus or job.gpus_per_node or in_all // nodes or of_tasks()
    if not gpus and config.slurm and config.slurm.gpu_request == "none":
        gpus = config.slurm.gpus_per_node
    if not gpus and config.slurm and config.slurm.gpus_per_node:
        raise InputError(
            "slurm.gpus_per_node: the config asks for GPUs, but this job has none. Ask sbatch for "
            "them. If this cluster's Slurm does not manage GPUs, set slurm.gpu_request: none."
        )
    return _topology(config, nodes, gpus, int(os.environ.get("SLURM_NTASKS_PER_NODE", 1)))


def launched(config: Config) -> Topology:
    """The topology that torchrun or `accelerate launch` has started."""
    ranks = int(os.environ["WORLD_SIZE"])
    per_node = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    gpus = bool(usable() or os.environ.get("SLURM_GPUS_ON_NODE"))
    gpus = gpus or bool(config.slurm and config.slurm.gpus_per_node)
    return Topology(nodes=ranks // per_node, ranks_per_node=per_node, gpus=gpus)


def allocated_cpus() -> int:
    """The CPUs of the allocation's smallest node, from a list such as `8(x2),4`."""
    return min(map(int, re.findall(r"(?:^|,)(\d+)", os.environ["SLURM_JOB_CPUS_PER_NODE"])))


def shortages(ranks: Topology, memory: int) -> list[str]:
    """Warnings about an allocation that is too small, as Slurm's defaults often are."""
    warnings = []
    if (cpus := allocated_cpus()) < ranks.ranks_per_node:
        warnings.append(
            f"{ranks.ranks_per_node} ranks share {cpus} CPUs on a node. Ask sbatch for more, "
            "with --cpus-per-gpu or --ntasks-per-node."
        )
    per_cpu, per_node = (int(os.environ.get(f"SLURM_MEM_PER_{s}", 0)) for s in ("CPU", "NODE"))
    if 0 < (granted := (per_node or per_cpu * cpus) * 2**20) < memory:
        warnings.append(
            f"This job has {format_size(granted)} of memory on a node, and may need "
            f"{format_size(memory)}. Ask sbatch for more with --mem."
        )
    return warnings


def idle_gpus(ranks: Topology) -> str | None:
    """A warning, for a job that trains on the CPUs of this node although it has GPUs."""
    if ranks.gpus or "SLURM_JOB_ID" not in os.environ or not (count := present()):
        return None
    return (
        f"this run trains on CPUs, although {socket.gethostname()} has {count} "
        f"GPU{'s' * (count > 1)}. To use GPUs, set slurm.gpus_per_node. If this cluster's Slurm "
        "does not manage them, also set slurm.gpu_request: none."
    )


def _topology(config: Config, nodes: int, gpus: int, cpu_ranks: int = 1) -> Topology:
    ranks = config.engine.ranks_per_node or gpus or cpu_ranks
    if 0 < gpus < ranks:
        raise InputError(f"engine.ranks_per_node: {ranks} ranks cannot share {gpus} GPUs.")
    return Topology(nodes=nodes, ranks_per_node=ranks, gpus=gpus > 0)
