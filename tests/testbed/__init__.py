"""A real, throw-away Slurm cluster on this machine. It needs root on Debian.

Each host has its own network namespace, host name and /dev/shm, and nothing leads out of the
cluster: fetch models beforehand. Files are shared. `Site` holds the rules that a cluster may have.
"""

from tests.testbed.cluster import Cluster, running, what_is_missing
from tests.testbed.site import GPU_ONLY, ONE_JOB, VERSIONS, Site
from tests.testbed.waiting import wait_until

__all__ = [
    "GPU_ONLY",
    "ONE_JOB",
    "VERSIONS",
    "Cluster",
    "Site",
    "running",
    "wait_until",
    "what_is_missing",
]
