"""The most memory that this rank has held."""

import re
from pathlib import Path

import torch


def peak_memory(device: torch.device) -> int:
    """Bytes: torch's tensors on a GPU, or else the process's resident set. No device is awaited."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    # getrusage would start from the peak of the process that started this one.
    found = re.search(rb"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_bytes())
    return int(found[1]) * 1024 if found else 0
