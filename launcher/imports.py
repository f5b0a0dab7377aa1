"""Imports of the large libraries, which are most of the start of a job or a quick command."""

import gc
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType


@contextmanager
def quickly() -> Iterator[None]:
    """The collector would spend a quarter of their time on objects that live for ever."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def bitsandbytes() -> None:
    """Import it, if it is installed, before PEFT does so for its first adapter of any kind.

    On some CPUs its import would fetch code from the hub and run it, or else tell the user to set
    trust_remote_code. That kernel serves only packed weights, which are never made here.
    """
    if "bitsandbytes" in sys.modules or not find_spec("bitsandbytes"):
        return
    log = logging.getLogger("bitsandbytes.backends.cpu.ops")
    log.addFilter(lambda record: "kernels-community" not in str(record.msg))
    kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = ModuleType("kernels")
    try:
        import_module("bitsandbytes")
    finally:
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels
