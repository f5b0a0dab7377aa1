"""A little disk space that a stage holds back, so that it can still say that the disk is full."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from launcher.runs.folder import RunFolder

_NAME, _SIZE = ".reserve", 2**18


@contextmanager
def held(run: RunFolder) -> Iterator[None]:
    hold(run)
    try:
        yield
    finally:
        release(run)


def hold(run: RunFolder) -> None:
    with suppress(OSError), (run.state / _NAME).open("xb") as file:
        file.write(os.urandom(_SIZE))  # Zeros would take no room where files are compressed.


def release(run: RunFolder) -> None:
    with suppress(OSError):
        (run.state / _NAME).unlink()
