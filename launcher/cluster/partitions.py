"""What Slurm tells about the partitions that a job asks for. A site may keep all of it private."""

import re

from launcher.cluster import environment, slurm
from launcher.config.slurm import Resources

_IN_SERVICE = re.compile(r"(idle|alloc|mix|comp|plnd)[~#+-]?")


def has_all_nodes(resources: Resources) -> bool:
    """Whether it is certain that no node is down, drained or reserved."""
    states = _of_nodes(resources, "%t")
    return bool(states) and all(map(_IN_SERVICE.fullmatch, states))


def memory_of_whole_nodes(resources: Resources) -> int:
    """The bytes of the smallest node if the job gets whole nodes, or else 0."""
    whole = resources.sbatch.get("exclusive") is True
    if not (whole or set(_of_nodes(resources, "%h")) == {"EXCLUSIVE"}):
        return 0
    sizes = (size.rstrip("+") for size in _of_nodes(resources, "%m"))
    return min((int(size) for size in sizes if size.isdigit()), default=0) * 2**20


def memory_per_cpu(resources: Resources) -> int:
    """The bytes that come with each CPU, where a job names no memory. 0 if there is no rate."""
    names = (resources.partition or "").split(",")
    for line in _ask(resources, "scontrol", "--oneliner", "show", "partition"):
        name = re.match(r"PartitionName=(\S+)", line)
        is_asked = name and name[1] in names if resources.partition else " Default=YES " in line
        if is_asked and (rate := re.search(r" DefMemPerCPU=(\d+)", line)):
            return int(rate[1]) * 2**20
    return 0


def _of_nodes(resources: Resources, field: str) -> list[str]:
    lines = _ask(resources, "sinfo", "--noheader", "--all", f"--format=%P {field}")
    names = resources.partition and resources.partition.split(",")
    rows = (line.split() for line in lines if len(line.split()) == 2)
    return [
        value
        for name, value in rows
        if (name.removesuffix("*") in names if names else name.endswith("*"))
    ]


def _ask(resources: Resources, program: str, *arguments: str) -> list[str]:
    cluster = [f"--clusters={name}"] if (name := environment.cluster_for(resources)) else []
    try:
        return slurm.command(program, *cluster, *arguments).splitlines()
    except slurm.SlurmError:
        return []
