"""The locks of a run folder. The kernel frees them when their holder dies."""

import fcntl
from pathlib import Path

from filelock import FileLock

from launcher.runs.folder import RunFolder


def submitting(run: RunFolder) -> FileLock:
    """Held while deciding whether to start the run, and until that is written down."""
    return FileLock(run.path / ".locks" / "submitting")


def working(run: RunFolder) -> FileLock:
    """Held by a command that carries out stages itself."""
    return FileLock(run.path / ".locks" / "working", thread_local=False)


def is_worked_on(run: RunFolder) -> bool:
    try:
        # filelock would open it for writing, which a read-only mount does not allow.
        with Path(working(run).lock_file).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError:  # It is held, or is not ours to read. The run's records must then do.
        return True
    return False
