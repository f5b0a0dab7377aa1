"""Every lock that the launcher takes: by `flock` where that works, and otherwise by a lease.

One disk may have `flock` on the login node and not on the compute nodes, so each kind of holder
shows itself and then looks for the other. A lease shows as a folder beside the lock file. A holder
of `flock` gives the lock file a length, and renews its time.
"""

import errno
import fcntl
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from pathlib import Path

from launcher import events, leases
from launcher.errors import RunError, is_out_of_room
from launcher.leases import Holder, LeaseWatch

_LOCAL_ONLY = {"localflock", "nolock", "local_lock=all", "local_lock=flock"}
"""Mount options of Lustre and NFS under which `flock` succeeds, and no other node hears of it."""
_descriptors: set[int] = set()
_leases: dict[Path, Path] = {}
"""For each lock that this process holds by a lease, the file that it renews."""


class Busy(Exception):
    """A living process holds the lock."""


class _NoFlock(Exception):
    pass


@contextmanager
def held(
    path: Path, wait: bool = True, warn: Callable[[str], object] | None = events.warn
) -> Iterator[None]:
    """Without `wait` it raises `Busy`, but still waits to learn whether the holder is alive."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        descriptor = stack.enter_context(_opened(path))
        try:
            stack.enter_context(_by_flock(path, descriptor, wait))
        except _NoFlock as cause:
            stack.enter_context(_by_lease(path, descriptor, wait))
            message = (
                f"File locks do not work on the disk at {_mount(descriptor)[0]} ({cause}), so "
                "lease files take their place. After a crash, a command may wait for a minute."
            )
            if warn:
                with redirect_stdout(sys.stderr):  # Stdout may be for JSON.
                    warn(message)
        yield


def confirm(path: Path) -> None:
    """Call it before a step that cannot be undone. A process that stands still loses a lease."""
    if path in _leases and not leases.fresh_status(_leases[path]):
        raise RunError(
            f"This process stood still for so long that another took over its lock {path}. "
            "Give the same command again."
        )


def is_held(path: Path) -> bool:
    """It writes nothing, so it also works on a read-only mount."""
    try:
        holders = leases.holders(_lease(path))
        with path.open("rb") as file:
            try:
                if not _flock(file.fileno(), fcntl.LOCK_SH):
                    return True
            except _NoFlock:
                holders += _flock_holders(path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError:  # It is not ours to read.
        return True
    return any(holder.seems_alive for holder in holders)


def why_no_flock(folder: Path) -> str | None:
    """What keeps this machine from using `flock` in a folder that it can write to, if anything."""
    nearest = next(filter(Path.exists, (folder, *folder.parents)))
    with tempfile.NamedTemporaryFile(dir=nearest, prefix=".flock-") as file:
        try:
            _flock(file.fileno(), fcntl.LOCK_EX)
        except _NoFlock as cause:
            return str(cause)
    return None


@contextmanager
def _by_flock(path: Path, descriptor: int, wait: bool) -> Iterator[None]:
    for _ in _patiently():
        if _flock(descriptor, fcntl.LOCK_EX):
            break
        if not wait:
            raise Busy
    watch = LeaseWatch()
    try:
        for _ in _patiently():
            _show(descriptor, True)
            if not (holders := leases.holders(_lease(path))):
                break
            _show(descriptor, False)  # The lease goes first, or each would wait for the other.
            _clear_dead(holders, watch, wait, leases.end)
        with _renewing(descriptor):
            yield
    finally:
        with suppress(OSError):
            _show(descriptor, False)
            fcntl.flock(descriptor, fcntl.LOCK_UN)


@contextmanager
def _by_lease(path: Path, descriptor: int, wait: bool) -> Iterator[None]:
    watch, own = LeaseWatch(), None
    try:
        for _ in _patiently():
            if holders := leases.holders(_lease(path)):
                _clear_dead(holders, watch, wait, leases.end)
            elif own := leases.take(_lease(path)):
                break
        assert own
        with _renewing(own):
            for _ in _patiently():
                if not (holders := _flock_holders(path)):
                    break
                _clear_dead(holders, watch, wait, lambda _: _show(descriptor, False))
            _leases[path] = own
            yield
    finally:
        if own:
            _leases.pop(path, None)
            with suppress(OSError):  # It then expires.
                leases.end(own)


def _clear_dead(
    holders: list[Holder], watch: LeaseWatch, wait: bool, clear: Callable[[Path], None]
) -> None:
    for holder in holders:
        alive = watch.is_alive(holder)
        if alive is False:
            clear(holder.file)
        elif alive and not wait:
            raise Busy


def _flock(descriptor: int, kind: int) -> bool:
    """Whether it was free. File systems refuse with many numbers: 524, ENOLCK, ENOSYS and more."""
    if options := _LOCAL_ONLY & _mount(descriptor)[1]:
        raise _NoFlock(f"it is mounted with {min(options)}")
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):
            return False
        raise _NoFlock(f"flock fails with error {error.errno}") from None
    return True


def _mount(descriptor: int) -> tuple[str, set[str]]:
    """Where the file's disk is mounted, and with which options."""
    device = os.fstat(descriptor).st_dev
    for line in _mounts():
        _, _, number, _, point, *_, options = line.split()
        if number == f"{os.major(device)}:{os.minor(device)}":
            return point, set(options.split(","))
    return "this place", set()


def _mounts() -> list[str]:
    return Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()


def _lease(path: Path) -> Path:
    return path.with_name(path.name + leases.SUFFIX)


def _show(descriptor: int, holding: bool) -> None:
    try:
        os.ftruncate(descriptor, holding)
    except OSError as error:
        if not is_out_of_room(error):  # `cancel` must work on a full disk.
            raise


def _flock_holders(path: Path) -> list[Holder]:
    status = leases.fresh_status(path)
    return [Holder(path, status.st_mtime)] if status and status.st_size else []


def _patiently() -> Iterator[None]:
    pause = 0.01
    while True:
        yield
        time.sleep(pause)
        pause = min(pause * 1.5, leases.RENEW_EVERY / 5)


@contextmanager
def _renewing(file: int | Path) -> Iterator[None]:
    done = threading.Event()

    def renew() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        while not done.wait(leases.RENEW_EVERY):
            with suppress(OSError):
                os.utime(file)

    # It shares no lock with other threads, so the process can still fork.
    thread = threading.Thread(target=renew, name="lock renewal", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    _descriptors.add(descriptor)
    try:
        yield descriptor
    finally:
        _descriptors.discard(descriptor)
        os.close(descriptor)


def _leave_to_parent() -> None:
    """A forked child would keep the lock after its holder's death."""
    while _descriptors:
        os.close(_descriptors.pop())


os.register_at_fork(after_in_child=_leave_to_parent)
