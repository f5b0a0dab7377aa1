"""Packages that the libraries import wherever they are installed, and that few runs need.

Each library looks for such a package once, and remembers the answer.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any


@contextmanager
def without_bitsandbytes() -> Iterator[None]:
    """PEFT would import it for every adapter, which takes a second and may fetch code from the hub.

    Unless it has been imported, a model has none of its layers.
    """
    from peft.import_utils import is_bnb_4bit_available, is_bnb_available

    with _taken_for_missing("bitsandbytes", is_bnb_available, is_bnb_4bit_available):
        yield


def import_transformers() -> None:
    """Without SciPy, which it would import for the losses of object detection."""
    from transformers.utils import is_scipy_available

    with _taken_for_missing("scipy", is_scipy_available):
        import_module("transformers.modeling_utils")


@contextmanager
def _taken_for_missing(package: str, *questions: Any) -> Iterator[None]:
    """The cached `questions` say no until the block ends. Importing the package still works."""
    if package in sys.modules or not all(hasattr(ask, "cache_clear") for ask in questions):
        yield
        return
    try:
        sys.modules[package] = None  # type: ignore[assignment]
        try:
            for ask in questions:
                ask.cache_clear()
                ask()
        finally:
            del sys.modules[package]
        yield
    finally:
        for ask in questions:
            ask.cache_clear()
