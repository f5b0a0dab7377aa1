"""Counts how often the host waits for a GPU, simulated or real, and on which lines."""

import contextlib
import traceback
import warnings
from collections import Counter
from pathlib import Path

import torch

from tests import simulated

_WARNING = "called a synchronizing CUDA operation"
_LOOKED_THROUGH = (str(Path(torch.__file__).parent), warnings.__file__, __file__)


@contextlib.contextmanager
def host_waits():
    """Gives a Counter by `file:line`. A wait within torch counts for the line that called torch."""
    waits = Counter()
    with warnings.catch_warnings():
        show = warnings.showwarning

        def count(message, *details):
            if _WARNING not in str(message):
                return show(message, *details)
            stack = traceback.extract_stack()
            callers = [one for one in stack if not one.filename.startswith(_LOOKED_THROUGH)]
            waits[f"{callers[-1].filename}:{callers[-1].lineno}" if callers else "autograd"] += 1

        warnings.filterwarnings("always", _WARNING)
        warnings.showwarning = count
        before = _waits_so_far()
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")
    # A few of torch's bindings print a warning and do not hand it to Python.
    if (unseen := _waits_so_far() - before - waits.total()) > 0:
        waits["an unknown line"] = unseen


def _waits_so_far():
    return simulated.library.state().waits if simulated.is_installed() else 0
