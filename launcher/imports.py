"""Importing torch, transformers and PEFT is most of a job's start."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quickly() -> Iterator[None]:
    """The collector would spend a quarter of that time on objects that live for ever."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
