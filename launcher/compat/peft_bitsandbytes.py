"""PEFT imports bitsandbytes for every adapter, and remembers whether it has found it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def only_if_imported() -> Iterator[None]:
    """In this block, PEFT takes bitsandbytes for missing unless something has imported it.

    Without that import a model has none of its layers. The import takes over a second, and may
    fetch code from the hub.
    """
    if "bitsandbytes" in sys.modules:
        yield
        return
    from peft.import_utils import is_bnb_4bit_available, is_bnb_available

    def forget() -> None:
        is_bnb_available.cache_clear()
        is_bnb_4bit_available.cache_clear()

    forget()
    sys.modules["bitsandbytes"] = None  # type: ignore[assignment]
    try:
        is_bnb_available()
    finally:
        del sys.modules["bitsandbytes"]
    try:
        yield
    finally:
        forget()
