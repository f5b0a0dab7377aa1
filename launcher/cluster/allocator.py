"""The allocators of a rank's tensors: glibc's malloc on a CPU, and torch's own on a GPU."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager

from launcher.cluster.gpus import torch_build

_SETTINGS = {
    # Freed tensors are used again, rather than handed back and faulted in anew page by page.
    **{"mmap_threshold": 2**25, "trim_threshold": 2**40, "hugetlb": 1},
    # Aligning a tensor leaves scraps. If those are cached, they keep the holes from joining.
    **{"tcache_count": 0, "mxfast": 0},
}
CPU_ALLOCATOR = {
    "GLIBC_TUNABLES": ":".join(f"glibc.malloc.{key}={value}" for key, value in _SETTINGS.items())
}
"""glibc reads it only as a process starts."""

_M_MMAP_THRESHOLD = -3


def expand_gpu_segments() -> None:
    """Micro-batches differ in length, and would leave CUDA's fixed segments full of holes.

    Call it before torch is imported. Any settings of the user's own stay as they are.
    """
    # torch 2.9 reads only the older name for CUDA, and later releases read both.
    names = {"PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"}
    if not names & os.environ.keys() and torch_build().get("cuda"):
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"


@contextmanager
def handing_back_weights(wanted: bool = True) -> Iterator[None]:
    """Gathered weights leave holes in the heap, and only a backward pass has much to fill them."""
    # Other settings could not be put back: glibc neither tells them nor resumes adapting its own.
    if not (wanted and CPU_ALLOCATOR.items() <= os.environ.items()):
        yield
        return
    set_option = ctypes.CDLL(None).mallopt
    set_option(_M_MMAP_THRESHOLD, 2**20)
    try:
        yield
    finally:
        set_option(_M_MMAP_THRESHOLD, _SETTINGS["mmap_threshold"])
