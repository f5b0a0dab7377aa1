"""Imports of the large libraries, which are most of the start of a job or a quick command."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quickly() -> Iterator[None]:
    """The collector would spend a quarter of their time on objects that live for ever."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
