"""What torch's compiler made for a run, kept for the next job, which may be on another node.

Loading it runs code. So it is read only by the user who wrote it, and only if no one else could.
"""

import hashlib
import os
import stat
from contextlib import suppress
from pathlib import Path

from launcher import atomic
from launcher.privacy import Readers
from launcher.runs.folder import RunFolder

_DIGEST = hashlib.sha256().digest_size


def _file(run: RunFolder) -> Path:
    return run.state / "compiled.bin"


def write(run: RunFolder, maker: str, artifacts: bytes) -> None:
    """`maker` names the compiler. A failure costs the next job only time."""
    with suppress(OSError):
        content = _digest(maker, artifacts) + artifacts
        atomic.write_bytes(_file(run), content, Readers(everyone=False))


def read(run: RunFolder, maker: str) -> bytes | None:
    """None if it is missing, damaged, another compiler's, or not to be trusted."""
    with suppress(OSError), _file(run).open("rb") as file:
        found = os.fstat(file.fileno())
        if found.st_uid == os.getuid() and not found.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            digest, artifacts = file.read(_DIGEST), file.read()
            return artifacts if digest == _digest(maker, artifacts) else None
    return None


def _digest(maker: str, artifacts: bytes) -> bytes:
    return hashlib.sha256(maker.encode() + artifacts).digest()
