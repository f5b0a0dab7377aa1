"""Keeps libraries from code that only a real GPU can run."""

import torch

from launcher.compat.bitsandbytes import import_offline


def import_portable_code():
    """Call this while torch still says that it has no GPU."""
    # Inductor's kernels for `cuda` are Triton's, so a compiled function runs as it is written.
    torch.compiler.set_stance("force_eager")
    # bitsandbytes would register its CUDA kernels. Without them it computes with torch's.
    import_offline()
