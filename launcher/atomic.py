"""Outputs appear whole or not at all, also across a crash or a power cut."""

import errno
import glob
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from launcher.privacy import EVERYONE, Readers

_UNIQUE = "[0-9a-f]" * 8
PARTIAL = f".*{_UNIQUE}.partial"
"""The glob for what a killed writer leaves behind."""


def partial_path(target: Path) -> Path:
    return target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")


def leftovers(target: Path) -> list[Path]:
    """What killed writers of this very target have left."""
    found = target.parent.glob(f".{glob.escape(target.name)}.{_UNIQUE}.partial")
    return [path for path in found if not path.is_symlink()]


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(target: Path, text: str) -> None:
    write_bytes(target, text.encode())


def write_bytes(target: Path, content: bytes, readers: Readers = EVERYONE) -> None:
    """Create or replace a file."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = partial_path(target)
    try:
        readers.create(partial)
        partial.write_bytes(content)
        sync(partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def new_folder(target: Path) -> Iterator[Path]:
    """Yield a hidden folder to fill and check, which becomes `target` if the block succeeds."""
    # Where the target is a link, as to a larger disk, the folder is made behind it.
    target = target.resolve() if target.is_symlink() else target
    partial = partial_path(target)
    partial.mkdir(parents=True)
    try:
        yield partial
        for path in [*partial.rglob("*"), partial]:
            sync(path)
        try:
            partial.rename(target)
        except OSError as error:
            if error.errno in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
                raise FileExistsError(f"{target} is in the way. Move it, and try again.") from None
            raise
        sync(target.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
