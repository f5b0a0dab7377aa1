"""A lock made of `rename` alone, for file systems on which `flock` does not work.

The lease is a folder with one empty file, whose name says who holds it and whose time the holder
renews. A folder can be renamed onto another only if that is empty, so one taker wins. A dead
holder's file is removed by its own name, so nobody can remove a later holder's by mistake.
"""

import errno
import hashlib
import os
import shutil
import socket
import stat
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from launcher import atomic

RENEW_EVERY = 5.0
EXPIRES_AFTER = 60.0
SUFFIX = ".lease"
FILE = r"\.lease/[0-9a-f]{16}-\d+-\d+-[0-9a-f]{8}"
"""The pattern of what a holder that was killed leaves, after the name of the lock file."""


@dataclass(frozen=True)
class Holder:
    file: Path
    renewed: float
    alive: bool | None = None
    """Known only for a process of this machine."""

    @property
    def seems_alive(self) -> bool:
        """At one look. Whoever wants to take its place asks a `LeaseWatch`."""
        recent = abs(time.time() - self.renewed) < EXPIRES_AFTER
        return recent if self.alive is None else self.alive


@dataclass
class LeaseWatch:
    """Tells the living from the dead by their renewals, so that clocks need not agree."""

    _first: dict[Path, tuple[float, float]] = field(default_factory=dict)

    def is_alive(self, holder: Holder) -> bool | None:
        """None until it is known."""
        if holder.alive is not None:
            return holder.alive
        now = time.monotonic()
        renewed, since = self._first.setdefault(holder.file, (holder.renewed, now))
        if renewed != holder.renewed:
            self._first[holder.file] = holder.renewed, now
            return True
        # An old time proves nothing yet: the file system may have stood still for both of us.
        patience = EXPIRES_AFTER if holder.seems_alive else 3 * RENEW_EVERY
        return False if now - since > patience else None


def take(lease: Path) -> Path | None:
    """The file to renew, or None if the lease is another's."""
    name = f"{_machine()}-{os.getpid()}-{_started(os.getpid())}-{uuid.uuid4().hex[:8]}"
    offer = atomic.partial_path(lease)
    offer.mkdir()
    try:
        with suppress(OSError):  # A colleague who may write here may also clear up after us.
            offer.chmod(stat.S_IMODE(lease.parent.stat().st_mode) & ~stat.S_ISVTX)
        (offer / name).touch()
        offer.rename(lease)
    except OSError as error:
        # NFS may report a failure for a rename that it has carried out.
        if (lease / name).exists():
            return lease / name
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        return None
    finally:
        shutil.rmtree(offer, ignore_errors=True)
    return lease / name


def end(file: Path) -> None:
    file.unlink(missing_ok=True)
    with suppress(OSError):  # The next holder is already there.
        file.parent.rmdir()


def holders(lease: Path) -> list[Holder]:
    found = []
    with suppress(FileNotFoundError, NotADirectoryError):
        for file in lease.iterdir():
            if status := fresh_status(file):
                found.append(Holder(file, status.st_mtime, _is_running(file.name)))
    return found


def fresh_status(file: Path) -> os.stat_result | None:
    """NFS answers `stat` from its cache for up to a minute, but asks the server on `open`."""
    try:
        with file.open("rb") as opened:
            return os.fstat(opened.fileno())
    except PermissionError:
        return file.stat()
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE):
            return None
        raise


def _is_running(name: str) -> bool | None:
    machine, *process = name.split("-")
    if machine != _machine() or len(process) != 3 or not process[0].isdecimal():
        return None
    return _started(int(process[0])) == process[1]


def _machine() -> str:
    """The same for two processes only if each can see the other under its id."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    where = (socket.gethostname(), boot, Path("/proc/self/ns/pid").readlink(), os.getuid())
    return hashlib.sha256(repr(where).encode()).hexdigest()[:16]


def _started(pid: int) -> str | None:
    """It tells a process from a later one with the same id."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    return None if state == "Z" else fields[18]
