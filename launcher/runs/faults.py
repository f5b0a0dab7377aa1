"""Telling from an exception or a log what kind of fault it is, and what to do about it."""

import errno
import os
import re
import traceback

from launcher.errors import OUT_OF_ROOM, InputError, NodeError, RunError
from launcher.runs.records import Fault, FaultKind, Stage
from launcher.version import __version__

AGAIN = "Give the same command again to resume."
NO_KERNELS = (
    "no kernel image is available|CUBLAS_STATUS_ARCH_MISMATCH|invalid device function"
    "|hipErrorNoBinaryForGpu"
)
FOR_KERNELS = (
    "Install a build of torch for this GPU, or name one in slurm.python. A V100 or P100 needs one "
    "for CUDA 12.6, since CUDA 13 has dropped them."
)

_BY_WORDING: list[tuple[FaultKind, str, str]] = [
    (
        "error",
        # Of an error in a log, or in a library's own exception, only the wording is left.
        "|".join(map(os.strerror, OUT_OF_ROOM)),
        "Free some space, then submit again to resume from the last checkpoint.",
    ),
    ("error", NO_KERNELS, FOR_KERNELS),
    (
        "error",
        "driver on your system is too old|driver version is insufficient",
        "Install a build of torch for the CUDA version that nvidia-smi shows on a compute node, "
        "or name one in slurm.python.",
    ),
    (
        "error",
        "Duplicate GPU detected",
        "Two ranks were given the same GPU. Leave the GPU binding out of slurm.srun, and do not "
        "set the visible devices in slurm.setup.",
    ),
    (
        "memory",
        r"OutOfMemoryError|out of memory|ALLOC_FAILED|can't allocate memory|^MemoryError",
        "Lower data.max_length, use more GPUs, or set engine.type: zero3 with engine.offload.",
    ),
    (
        "node",
        r"ECC error|NVLink error|unspecified launch failure|busy or unavailable|fallen off the bus"
        r"|CUDA unknown error|driver initialization failed"
        rf"|\[Errno ({errno.EIO}|{errno.ESTALE})\]",
        "If it is always this node, avoid it with slurm.sbatch: {exclude: NODE}.",
    ),
    (
        "communication",
        r"^Dist(Backend|Network|Store)?Error|NCCL (error|communicator)|Watchdog caught"
        r"|gloo/transport|Connection (closed|reset) by peer",
        "Check the network between the nodes, or name another in slurm.interface. NCCL_DEBUG=INFO "
        "under slurm.env shows more.",
    ),
]


def from_exception(error: BaseException) -> Fault:
    if isinstance(error, InputError):
        return Fault(kind="input", message=str(error))
    if isinstance(error, NodeError):
        return Fault(kind="node", message=str(error))
    if isinstance(error, RunError):
        return Fault(kind="error", message=str(error))
    return from_text(f"{type(error).__name__}: {error}".strip()[:2000])


def traced(error: Exception) -> Fault:
    """Its fault. An error that we did not foresee also leaves its traceback in the log."""
    if not isinstance(error, InputError | RunError):
        traceback.print_exception(error)
    return from_exception(error)


def from_text(message: str) -> Fault:
    for kind, wording, advice in _BY_WORDING:
        if re.search(wording, message):
            return Fault(kind=kind, message=message, advice=advice)
    advice = "The log has the traceback. Once the cause is mended, submit again to resume."
    return Fault(kind="error", message=message, advice=advice)


def of_another_version(submitted_with: str) -> Fault | None:
    """A plan holds only for the launcher that checked it."""
    if submitted_with == __version__:
        return None
    message = (
        f"this run was submitted with launcher {submitted_with}, but this is {__version__}. "
        "Submit it again to check it with this version."
    )
    return Fault(kind="lost", message=message, advice=AGAIN)


def of_silent_job(stage: Stage, section: str, state: str | None, last_words: list[str]) -> Fault:
    """Of a stage that left no record of its end. Last words are from before the launcher began.

    `section` is where the config sets the stage's resources.
    """
    if last_words:
        said = " ".join(last_words[-3:])
        message = f"the {stage} job ended before the launcher started: {said}"
        if entry := re.search(r"entry \d+ of slurm.setup", said):
            advice = f"Correct or remove {entry[0]}, which a compute node must be able to run."
        else:
            advice = f"Check setup and python under {section}, and that the nodes see this Python."
    else:
        message = f"the {stage} stage ended without a word" + (f" ({state})" if state else "")
        lacking = {"TIMEOUT": "time", "OUT_OF_MEMORY": "memory"}.get(state or "")
        if not lacking:
            return Fault(kind="lost", message=message, advice=AGAIN)
        advice = f"Raise {lacking} under {section}."
    return Fault(kind="lost", message=message, advice=f"{advice} Then submit again.")
