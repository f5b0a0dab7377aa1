"""A `cuda` device in host memory, for a CPU build of torch. See docs/testing.md.

Values are real, and so are CUDA's autocast and its checks of devices. Nothing here needs pytest.
"""

import sys

from tests.simulated import library
from tests.simulated.library import what_is_missing

__all__ = ["install", "is_installed", "what_is_missing"]


def is_installed():
    return "tests.simulated.cuda" in sys.modules


def install():
    """Give this process two GPUs, for good. Call it before anything imports torch."""
    if is_installed():
        return
    if "torch" in sys.modules:
        raise RuntimeError("The simulated GPU must be installed before torch is imported.")
    library.loaded()
    from tests.simulated import collectives, cuda, kernels, libraries

    libraries.import_portable_code()
    cuda.install()
    kernels.install()
    collectives.install()
