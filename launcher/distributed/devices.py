"""Which GPU is a rank's own, and proving that it computes."""

import gc
import os
import re
import socket

import torch

from launcher.errors import NodeError, RunError
from launcher.runs import faults
from launcher.runs.plan import Topology

_AVOID = "avoid the node with slurm.sbatch: {exclude: NODE}"


def binding() -> str | None:
    """How Slurm has dealt the node's GPUs to the tasks, such as `per_task:1`, if it has."""
    # The first is the step's own, whichever option led to it. The others are the user's requests.
    for name in ("SLURMD_TRES_BIND", "SLURM_TRES_BIND"):
        if found := re.search(r"\bgpu:(?:verbose,)?([^+;]+)", os.environ.get(name, "")):
            return None if found[1] == "none" else found[1]
    if asked := os.environ.get("SLURM_GPU_BIND", "").removeprefix("verbose").lstrip(","):
        return None if asked == "none" else asked
    each = os.environ.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2]
    return f"per_task:{each}" if each else None


def own_index(rank: int, topology: Topology, visible: int) -> int | None:
    """Among the GPUs that this rank sees. None if there is none for it."""
    local = rank % topology.ranks_per_node
    if visible and binding():
        return local % visible  # `closest` gives neighbouring ranks the same few.
    return local if local < visible else None


def limit_visible(topology: Topology) -> None:
    """Before any library looks for GPUs, since the driver reads these variables only once."""
    if not topology.gpus:
        # Otherwise DeepSpeed and accelerate would take any GPU that they can see.
        os.environ.update(CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="-1", DS_ACCELERATOR="cpu")
    elif torch.version.hip:
        filter_amd_gpus_once()


def working_device(rank: int, topology: Topology) -> torch.device:
    limit_visible(topology)
    if not topology.gpus:
        os.environ["LOCAL_RANK"] = str(rank % topology.ranks_per_node)
        return torch.device("cpu")
    visible = torch.cuda.device_count()
    if (index := own_index(rank, topology, visible)) is None:
        raise _too_few(visible, topology)
    os.environ["LOCAL_RANK"] = str(index)
    device = torch.device("cuda", index)
    torch.cuda.set_device(device)
    try:
        ones = torch.ones(64, 64, device=device)
        product = (ones @ ones).mean().item()
    except RuntimeError as error:
        if not re.search(faults.NO_KERNELS, str(error)):
            raise
        raise _no_kernels(device) from error
    if product != 64:
        raise NodeError(f"GPU {index} of {socket.gethostname()} multiplies wrongly.")
    return device


def release(device: torch.device) -> None:
    """Give the memory of a model that is no longer used back to the driver."""
    # Hooks tie a model into cycles, and collecting its engine may set free further ones.
    gc.collect()
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()


def filter_amd_gpus_once() -> None:
    """Slurm lists a task's GPUs in several variables. HIP would pick from its pick, and miss."""
    if listed := os.environ.get("ROCR_VISIBLE_DEVICES"):
        for name in ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"):
            if os.environ.get(name) == listed:
                del os.environ[name]


def _too_few(visible: int, topology: Topology) -> Exception:
    problem = (
        f"this job is to train on GPUs, but torch {torch.__version__} sees {visible} on "
        f"{socket.gethostname()}"
    )
    if not (torch.version.cuda or torch.version.hip):
        return RunError(
            f"{problem}. It is a CPU build. Install a CUDA or ROCm build, or name one in "
            "slurm.python."
        )
    if visible:
        return NodeError(
            f"{problem}, for {topology.ranks_per_node} ranks. Check slurm.gpus_per_node and "
            f"whatever sets the visible devices (slurm.setup), or {_AVOID}."
        )
    maker = "AMD" if torch.version.hip else "NVIDIA"
    return NodeError(
        f"{problem}. It is a build for {maker}'s. Check that the driver is loaded (slurm.setup) "
        f"and that a container is given the GPUs (slurm.python), or {_AVOID}."
    )


def _no_kernels(device: torch.device) -> RunError:
    gpu = torch.cuda.get_device_properties(device)
    kind = gpu.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
    return RunError(
        f"torch {torch.__version__} has no kernels for the {gpu.name} ({kind}) of "
        f"{socket.gethostname()}, only for {', '.join(torch.cuda.get_arch_list())}. "
        f"{faults.FOR_KERNELS}"
    )
