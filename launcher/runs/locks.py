"""The locks of a run folder. The kernel frees them when their holder dies."""

from filelock import FileLock, Timeout

from launcher.runs.folder import RunFolder


def submitting(run: RunFolder) -> FileLock:
    """Held while deciding whether to start the run, and until that is written down."""
    return FileLock(run.path / ".locks" / "submitting")


def working(run: RunFolder) -> FileLock:
    """Held by a command that carries out stages itself."""
    return FileLock(run.path / ".locks" / "working", thread_local=False)


def is_worked_on(run: RunFolder) -> bool:
    try:
        # A moment's patience, as another command may be asking the same.
        with working(run).acquire(timeout=0.2):
            return False
    except Timeout:
        return True
    except PermissionError:  # someone else's run: its records must do
        return True
