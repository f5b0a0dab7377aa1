"""What torch's compiler made for a run, kept for the next job, which may be on another node.

Loading it runs code. So it is read only by the user who wrote it, and only if no one else could.
A copy of someone else's run belongs to whoever copied it, so it must also be where it was written.
"""

import hashlib
import io
import os
import stat
from contextlib import suppress
from pathlib import Path

from launcher import atomic
from launcher.privacy import Readers
from launcher.runs.folder import RunFolder

_DIGEST = hashlib.sha256().digest_size
_LENGTH = 8


def _file(run: RunFolder) -> Path:
    return run.state / "compiled.bin"


def write(run: RunFolder, maker: str, parts: list[bytes]) -> None:
    """`maker` names the compiler. A failure costs the next job only time."""
    artifacts = b"".join(len(part).to_bytes(_LENGTH) + part for part in parts)
    with suppress(OSError):
        content = _digest(run, maker, artifacts) + artifacts
        atomic.write_bytes(_file(run), content, Readers(everyone=False))


def read(run: RunFolder, maker: str) -> list[bytes]:
    """Nothing if it is missing, damaged, another compiler's, or not to be trusted."""
    with suppress(OSError), _file(run).open("rb") as file:
        found = os.fstat(file.fileno())
        if found.st_uid == os.getuid() and not found.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            digest, artifacts = file.read(_DIGEST), file.read()
            return _parts(artifacts) if digest == _digest(run, maker, artifacts) else []
    return []


def _parts(artifacts: bytes) -> list[bytes]:
    stream, parts = io.BytesIO(artifacts), []
    while length := stream.read(_LENGTH):
        parts.append(stream.read(int.from_bytes(length)))
    return parts


def _digest(run: RunFolder, maker: str, artifacts: bytes) -> bytes:
    """A folder keeps its inode when it is renamed, and has the same on every node."""
    return hashlib.sha256(f"{run.state.stat().st_ino} {maker}".encode() + artifacts).digest()
