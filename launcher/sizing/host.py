"""How much of a node's memory the ranks may use."""

import os

from launcher.cluster.topology import allocated_cpus
from launcher.config.schema import Config


def host_limit(config: Config, running: bool) -> int | None:
    """Bytes. None where the job is yet to be queued, and will ask for what it needs."""
    if config.slurm and not running:
        return config.slurm.memory
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    mib = int(os.environ.get("SLURM_MEM_PER_NODE", 0))
    if not mib and "SLURM_JOB_CPUS_PER_NODE" in os.environ:
        mib = int(os.environ.get("SLURM_MEM_PER_CPU", 0)) * allocated_cpus()
    return min(mib * 2**20 or machine, machine)
