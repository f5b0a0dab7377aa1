"""Keeps libraries from code that only a real GPU can run."""

import contextlib
import importlib

import torch


def import_portable_code():
    """Call this while torch still says that it has no GPU."""
    # Inductor's kernels for `cuda` are Triton's, so a compiled function runs as it is written.
    torch.compiler.set_stance("force_eager")
    # It registers its CUDA kernels as it is imported. Without them it computes with torch's.
    with contextlib.suppress(ModuleNotFoundError):
        importlib.import_module("bitsandbytes")
