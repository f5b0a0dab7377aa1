"""Which environment variables reach a job and a rank, and which may be written down."""

import os
import re
import stat
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from launcher.cluster.allocator import CPU_ALLOCATOR, expand_gpu_segments
from launcher.cluster.gpus import asked_by_node
from launcher.cluster.shares import hide_others_gpus
from launcher.config.slurm import Resources, option_name
from launcher.errors import InputError

_OF_ANOTHER_JOB = re.compile(r"(SLURM|SLURMD|SRUN|SBATCH|SUBMITIT|PMI|PMIX)_.*")
_SHAPES_A_JOB = re.compile(
    r"(SLURMD|SUBMITIT)_.*|PMIX?_(RANK|SIZE|FD|JOBID|NAMESPACE|SERVER_.*)"
    r"|(SLURM|SRUN|SBATCH)_("
    r"(JOB|STEP|ARRAY|HET|CPU_BIND|CPUS|MEM|GPU|GRES|TRES|NTASKS|TASK|EXPORT|SUBMIT|SRUN|LAUNCH).*"
    r"|NPROCS|NNODES|NODELIST|PROCID|LOCALID|NODEID|GTIDS|RESTART_COUNT|DISTRIBUTION|LABELIO"
    r"|CLUSTERS|CLUSTER_NAME|WORKING_CLUSTER|OUTPUT|ERROR|INPUT|OPEN_MODE|STD(IN|OUT|ERR)MODE"
    r"|(NO_)?REQUEUE|SIGNAL|WAIT)"
)
"""What the launcher decides itself, and what a shell that has outlived its job still holds."""
_OF_ANOTHER_RANK = re.compile(
    r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_.*"
)
_FINDS_THE_CLUSTER = {"SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT"}
_SITE_DEFAULTS = ("account", "partition", "qos", "constraint", "reservation", "wckey")
_SPELLED_OTHERWISE = {
    "time": "TIMELIMIT",
    "switches": "REQ_SWITCH",
    "bb": "BURST_BUFFER",
    "cpu-freq": "CPU_FREQ_REQ",
    "segment": "SEGMENT_SIZE",
}
_VISIBLE_GPUS = (
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL",
)
_COMPILE_CACHES = {
    "TRITON_CACHE_DIR": "triton",
    "TORCH_EXTENSIONS_DIR": "extensions",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
}


def cluster_for(resources: Resources) -> str | None:
    """Where sbatch is to send the job, if not to this host's own cluster."""
    if resources.cluster or "SLURM_JOB_ID" in os.environ:
        return resources.cluster
    for name in ("SLURM_CLUSTERS", "SBATCH_CLUSTERS"):  # The first wins, as in sbatch.
        if cluster := os.environ.get(name):
            if "," in cluster or cluster == "all":
                raise InputError(
                    f"{name} is {cluster}, but the jobs of a run wait for each other, so they must "
                    "be on one cluster. Name it in slurm.cluster."
                )
            return cluster
    return None


def for_sbatch(resources: Resources) -> dict[str, str]:
    """The submitter's environment, less what would configure the job behind the config's back."""
    # A profile's SBATCH_* variables would beat the #SBATCH lines, so they only fill gaps.
    options = [key for key in (*_SITE_DEFAULTS, "time") if getattr(resources, key, None)]
    options += map(option_name, resources.sbatch)
    spelled = (_SPELLED_OTHERWISE.get(key, key.upper().replace("-", "_")) for key in options)
    chosen = {f"{prefix}_{name}" for name in spelled for prefix in ("SBATCH", "SLURM")}
    # Inside a job, what came from a profile cannot be told from what Slurm has set for that job.
    foreign = _OF_ANOTHER_JOB if "SLURM_JOB_ID" in os.environ else _SHAPES_A_JOB
    harmless = _FINDS_THE_CLUSTER | {f"SBATCH_{key.upper()}" for key in _SITE_DEFAULTS}
    kept = {
        name: value
        for name, value in os.environ.items()
        if name not in (*chosen, *_VISIBLE_GPUS)
        and (name in harmless or not (foreign.fullmatch(name) or _OF_ANOTHER_RANK.fullmatch(name)))
    }
    # Only sbatch reads this one. SLURM_CLUSTERS would redirect the job's own commands as well.
    if cluster := cluster_for(resources):
        kept["SBATCH_CLUSTERS"] = cluster
    return kept | {name: value for name, value in resources.env.items() if value is not None}


def for_ranks(on_cpus: bool = False) -> dict[str, str]:
    # The job's own setup may name rank 0's address.
    kept = {
        name: value
        for name, value in os.environ.items()
        if name == "MASTER_ADDR" or not _OF_ANOTHER_RANK.fullmatch(name)
    }
    return CPU_ALLOCATOR | kept if on_cpus else asked_by_node(kept)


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
    hide_others_gpus()
    _place_compile_caches()
    expand_gpu_segments()
    # Idle threads that sleep at once are slow to wake for the next operation. Those that spin
    # for long, as by default, slow everything to a crawl wherever cores are shared.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    usable = len(os.sched_getaffinity(0))
    granted = int(os.environ.get("SLURM_CPUS_PER_TASK", usable // ranks_on_node))
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, min(granted, usable))))


def _place_compile_caches() -> None:
    """By default most lie in the home folder, where jobs that share it over NFS hang."""
    stem = f"launcher-{os.getuid()}"
    # What we or torch chose in a parent process was checked on another node, if at all.
    inherited = rf"|.*/({stem}(-\w+)?/({'|'.join(_COMPILE_CACHES.values())})|torchinductor_[^/]+)"
    if unset := [n for n in _COMPILE_CACHES if re.fullmatch(inherited, os.environ.get(n, ""))]:
        folder = _private_folder(stem)
        os.environ.update({name: str(folder / _COMPILE_CACHES[name]) for name in unset})


def _private_folder(stem: str) -> Path:
    """Libraries run the code that they find in a cache, so nobody else may have written there."""
    # The spare names are fixed too, so that ranks and later jobs still share what was compiled.
    for name in (stem, f"{stem}-1", f"{stem}-2"):
        folder = Path(tempfile.gettempdir(), name)
        with suppress(OSError):
            folder.mkdir(mode=0o700)
        with suppress(OSError):
            found = folder.lstat()
            shared = found.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
            if stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not shared:
                folder.chmod(0o700)
                return folder
    return Path(tempfile.mkdtemp(prefix=f"{stem}-"))
