"""How many ranks there are, and whether they have GPUs."""

import os
import re
import shutil
import subprocess

from launcher.cluster import slurm
from launcher.config.fields import format_size
from launcher.config.schema import Config
from launcher.errors import InputError
from launcher.runs.plan import Topology


def planned(config: Config) -> Topology:
    """The topology that `submit` gives this config."""
    if config.slurm:
        return _topology(config, config.slurm.nodes, config.slurm.gpus_per_node)
    return _topology(config, 1, _local_gpus())


def allocated(config: Config) -> Topology:
    """The topology in the Slurm allocation that this process runs in."""
    job = slurm.job(os.environ["SLURM_JOB_ID"])
    if job is None or job.state != "RUNNING":
        raise InputError(f"Slurm job {os.environ['SLURM_JOB_ID']} (SLURM_JOB_ID) is not running.")
    nodes = int(os.environ["SLURM_JOB_NUM_NODES"])
    # The shell of salloc may be on the login node, which is not told what a node has.
    in_all = int(os.environ.get("SLURM_GPUS", "0").rpartition(":")[2])
    gpus = int(os.environ.get("SLURM_GPUS_ON_NODE", 0)) or job.gpus_per_node or in_all // nodes
    if not gpus and config.slurm and config.slurm.gpus_per_node:
        raise InputError("slurm.gpus_per_node: the config asks for GPUs, but this job has none.")
    return _topology(config, nodes, gpus, int(os.environ.get("SLURM_NTASKS_PER_NODE", 1)))


def launched(config: Config) -> Topology:
    """The topology that torchrun or `accelerate launch` has started."""
    ranks = int(os.environ["WORLD_SIZE"])
    per_node = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    gpus = bool(_local_gpus() or os.environ.get("SLURM_GPUS_ON_NODE"))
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


def _topology(config: Config, nodes: int, gpus: int, cpu_ranks: int = 1) -> Topology:
    ranks = config.engine.ranks_per_node or gpus or cpu_ranks
    if 0 < gpus < ranks:
        raise InputError(f"engine.ranks_per_node: {ranks} ranks cannot share {gpus} GPUs.")
    return Topology(nodes=nodes, ranks_per_node=ranks, gpus=gpus > 0)


def _local_gpus() -> int:
    if not shutil.which("nvidia-smi"):
        return 0
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    present = len(re.findall("^GPU ", listing, re.MULTILINE))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return present
    return min(present, sum(name.strip() not in ("", "-1") for name in visible.split(",")))
