"""Which environment variables reach a job and a rank, and which may be written down."""

import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from launcher.cluster.allocator import CPU_ALLOCATOR
from launcher.config.slurm import Resources

_OF_ANOTHER_JOB = re.compile(r"(SLURM|SLURMD|SRUN|SBATCH|SUBMITIT|PMI|PMIX)_.*")
_OF_ANOTHER_RANK = re.compile(
    r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_.*"
)
_FINDS_THE_CLUSTER = {"SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT"}


def for_sbatch(resources: Resources) -> dict[str, str]:
    """The submitter's environment, less what would configure the job behind the config's back."""
    # Sites and users set these in their profile. They beat #SBATCH lines, so they only fill gaps.
    gaps = {
        f"SBATCH_{key.upper()}"
        for key in ("account", "partition", "qos", "constraint", "reservation", "wckey")
        if not getattr(resources, key, None) and key not in resources.sbatch
    }
    kept = {
        name: value
        for name, value in os.environ.items()
        if name in _FINDS_THE_CLUSTER | gaps
        or not (_OF_ANOTHER_JOB.fullmatch(name) or _OF_ANOTHER_RANK.fullmatch(name))
    }
    kept.pop("CUDA_VISIBLE_DEVICES", None)
    return kept | {name: value for name, value in resources.env.items() if value is not None}


def for_ranks(on_cpus: bool = False) -> dict[str, str]:
    kept = {name: v for name, v in os.environ.items() if not _OF_ANOTHER_RANK.fullmatch(name)}
    return CPU_ALLOCATOR | kept if on_cpus else kept


@contextmanager
def replaced(environment: Mapping[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.clear()
    os.environ.update(environment)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def settle_in(ranks_on_node: int, offline: bool = True) -> None:
    """Prepare this process for computing. It must run before torch is imported."""
    # Everything was fetched before the queue, and a request from a sealed node only hangs.
    if offline:
        os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # By default these caches lie in the home folder, where jobs that share it over NFS hang.
    node_local = Path(tempfile.gettempdir()) / f"launcher-{os.getuid()}"
    os.environ.setdefault("TRITON_CACHE_DIR", str(node_local / "triton"))
    os.environ.setdefault("TORCH_EXTENSIONS_DIR", str(node_local / "extensions"))
    # Idle threads that sleep at once are slow to wake for the next operation. Those that spin
    # for long, as by default, slow everything to a crawl wherever cores are shared.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    usable = len(os.sched_getaffinity(0))
    granted = int(os.environ.get("SLURM_CPUS_PER_TASK", usable // ranks_on_node))
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, min(granted, usable))))
