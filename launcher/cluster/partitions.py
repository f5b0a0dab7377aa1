"""What Slurm tells about the partitions that a job asks for. A site may keep all of it private."""

import re
from contextlib import suppress
from dataclasses import dataclass

from launcher.cluster import environment, slurm
from launcher.config.slurm import Resources

_IN_SERVICE = re.compile(r"(idle|alloc|mix|comp|plnd)[~#+-]?")


@dataclass(frozen=True)
class _Nodes:
    """Those of a partition that are alike."""

    count: int
    state: str
    memory: int
    cpus: int
    gres: str
    whole: bool

    def gpus(self, kind: str | None) -> int:
        found = re.findall(r"(?:^|,)gpu(?::([^:,(]+))?:(\d+)", self.gres)
        return sum(int(count) for name, count in found if kind in (None, name))


def may_fit_later(asked: Resources, nodes: int, tasks_per_node: int) -> bool:
    """Whether enough nodes are large enough, if those count that are down, drained or reserved."""
    if not (known := _nodes(asked)):
        return True
    gpus = 0 if asked.gpu_request == "none" else asked.gpus_per_node
    large = [
        some
        for some in known
        if some.memory >= (asked.memory or 0)
        and some.cpus >= (asked.cpus_per_task or 1) * tasks_per_node
        and some.gpus(asked.gpu_type) >= gpus
    ]
    away = any(not _IN_SERVICE.fullmatch(some.state) for some in large)
    return away and sum(some.count for some in large) >= nodes


def memory_of_whole_nodes(resources: Resources) -> int:
    """The bytes of the smallest node if the job gets whole nodes, or else 0."""
    known = _nodes(resources)
    whole = resources.sbatch.get("exclusive") is True or all(some.whole for some in known)
    return min((some.memory for some in known), default=0) if whole else 0


def memory_per_cpu(resources: Resources) -> int:
    """The bytes that come with each CPU, where a job names no memory. 0 if there is no rate."""
    names = (resources.partition or "").split(",")
    for line in _ask(resources, "scontrol", "--oneliner", "show", "partition"):
        name = re.match(r"PartitionName=(\S+)", line)
        is_asked = name and name[1] in names if resources.partition else " Default=YES " in line
        if is_asked and (rate := re.search(r" DefMemPerCPU=(\d+)", line)):
            return int(rate[1]) * 2**20
    return 0


def _nodes(resources: Resources) -> list[_Nodes]:
    options = ["--noheader", "--all", "--exact", "--format=%P %D %t %m %c %G %h"]
    names, found = resources.partition and resources.partition.split(","), []
    for line in _ask(resources, "sinfo", *options):
        with suppress(ValueError):
            name, count, state, memory, cpus, gres, sharing = line.split()
            if name.removesuffix("*") in names if names else name.endswith("*"):
                sizes = int(memory) * 2**20, int(cpus)
                found.append(_Nodes(int(count), state, *sizes, gres, sharing == "EXCLUSIVE"))
    return found


def _ask(resources: Resources, program: str, *arguments: str) -> list[str]:
    cluster = [f"--clusters={name}"] if (name := environment.cluster_for(resources)) else []
    try:
        return slurm.command(program, *cluster, *arguments).splitlines()
    except slurm.SlurmError:
        return []
