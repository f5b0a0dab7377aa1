"""The GPUs of this machine and of this job, counted without torch."""

import contextlib
import os
import re
import runpy
import subprocess
from importlib.util import find_spec
from pathlib import Path
from typing import Any

DEVICES = Path("/dev")
AMD_AGENTS = Path("/sys/class/kfd/kfd/topology/nodes")
_SHARE = r"\bgpu(?::[^,=]+)?[:=](\d+)(?:,|$)"


def present() -> int:
    """Those that this process may open, whatever its variables and its torch."""
    return _nvidia() + _amd()


def usable() -> int:
    """Those that this interpreter's torch would see."""
    if not torch_build().get("hip"):  # Many a desktop has AMD graphics that no torch uses.
        return _left_by("CUDA_VISIBLE_DEVICES", _nvidia())
    of_hip = (
        "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in os.environ else "CUDA_VISIBLE_DEVICES"
    )
    return _left_by(of_hip, _left_by("ROCR_VISIBLE_DEVICES", _amd()))


def of_tasks() -> int:
    """The GPUs on each node of a job that has asked with `--gpus-per-task`."""
    tasks, nodes, on_node = (
        int(os.environ.get(f"SLURM_{name}", 1))
        for name in ("NTASKS", "JOB_NUM_NODES", "NTASKS_PER_NODE")
    )
    return _per_task() * max(on_node, tasks // nodes)


def asked_by_node(variables: dict[str, str]) -> dict[str, str]:
    """A job may have several GPUs a task, as for torchrun. srun would want so many a rank."""
    if _per_task() < 2:
        return variables
    shares = "SLURM_GPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SLURM_TRES_BIND", "SLURM_GPU_BIND"
    kept = {name: value for name, value in variables.items() if name not in shares}
    return kept | {"SLURM_GPUS_PER_NODE": str(of_tasks())}


def _per_task() -> int:
    """Slurm 24 has it only in the first variable, and Slurm 22 only in the second."""
    found = re.search(_SHARE, os.environ.get("SLURM_TRES_PER_TASK", ""))
    return int(found[1] if found else os.environ.get("SLURM_GPUS_PER_TASK", "0").split(":")[-1])


def _left_by(variable: str, count: int) -> int:
    if (listed := os.environ.get(variable)) is None:
        return count
    # The runtimes read up to the first entry that is no device, such as -1 or Slurm's NoDevFiles.
    entries = [*map(str.strip, listed.split(",")), ""]
    return min(count, [bool(re.match(r"\d|GPU-|MIG-", entry)) for entry in entries].index(False))


def _nvidia() -> int:
    try:
        done = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return 0
    return len(re.findall("^GPU ", done.stdout, re.MULTILINE))


def _amd() -> int:
    """The driver lists CPUs too, and the GPUs of other jobs and containers."""
    count = 0
    for path in AMD_AGENTS.glob("*/properties"):
        with contextlib.suppress(OSError):
            found = dict(re.findall(r"^(\w+) (\d+)$", path.read_text(), re.MULTILINE))
            files = DEVICES / "kfd", DEVICES / "dri" / f"renderD{found.get('drm_render_minor')}"
            opens = all(os.access(file, os.R_OK | os.W_OK) for file in files)
            count += opens and found.get("simd_count", "0") != "0"
    return count


def torch_build() -> dict[str, Any]:
    """`torch.version` with its `cuda` and `hip`, or nothing where torch is not installed."""
    torch = find_spec("torch")
    if not (torch and torch.origin):
        return {}
    # That file stands alone, and importing torch takes seconds.
    return runpy.run_path(str(Path(torch.origin).with_name("version.py")))


def lacking_kernels(gpu_type: str | None, build: dict[str, Any]) -> str | None:
    """Why that build of torch cannot run on a GPU of this name, where the name tells."""
    old = re.search(r"(?<![a-z0-9])([pv]100|p40)(?!\d)", (gpu_type or "").lower())
    if not old or int((build.get("cuda") or "0").partition(".")[0]) < 13:
        return None
    return (
        f"slurm.gpu_type: torch {build['__version__']} is built for CUDA {build['cuda']}, which "
        f"has no kernels for the {old[1].upper()}. Install a build for CUDA 12.6, or name one in "
        "slurm.python."
    )
