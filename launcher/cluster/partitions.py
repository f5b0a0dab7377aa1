"""What Slurm tells about the partitions that a job asks for. A site may keep all of it private."""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

from launcher.cluster import environment, slurm
from launcher.config.fields import parse_duration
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
        return sum(count for name, count in _gpus(self.gres).items() if kind in (None, name))


@dataclass(frozen=True)
class Offer:
    """The nodes of a partition that have the same GPUs."""

    partition: str
    is_default: bool
    time: int | None
    """The limit in seconds, if there is one."""
    gpu_type: str | None
    gpus: int
    """On each node."""
    nodes: int


def offers() -> list[Offer]:
    """Of the partitions that are up and shown to this user. Nothing where there is no Slurm."""
    found: Counter[tuple[str, bool, int | None, str | None, int]] = Counter()
    for line in _ask(Resources(), "sinfo", "--noheader", "--exact", "--format=%P %a %l %D %G"):
        with suppress(ValueError):
            name, state, limit, nodes, gres = line.split()
            time = parse_duration(limit) if limit[0].isdigit() else None
            for kind, count in (_gpus(gres) or {"": 0}).items() if state == "up" else ():
                partition = name.removesuffix("*"), name.endswith("*"), time
                found[*partition, kind or None, count] += int(nodes)
    return [Offer(*alike, nodes) for alike, nodes in found.items()]


def _gpus(gres: str) -> Counter[str]:
    """By type, which may be empty."""
    found: Counter[str] = Counter()
    for name, count in re.findall(r"(?:^|,)gpu(?::([^:,(]+))?:(\d+)", gres):
        found[name] += int(count)
    return found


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
