"""glibc's malloc, as it suits a rank whose tensors come from it."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager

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
