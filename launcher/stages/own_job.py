"""What `run` needs in order to come through a requeue of the user's own job."""

import contextlib
import hashlib
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from launcher import atomic
from launcher.cluster import slurm
from launcher.cluster.watch import TimeLimit
from launcher.runs.folder import RunFolder


def is_requeued(run: RunFolder) -> bool:
    """Whether this job has come back to a run that it took before."""
    restarted = int(os.environ.get("SLURM_RESTART_COUNT", 0)) > 0
    return restarted and run.exists() and run.submission().borrowed == os.environ["SLURM_JOB_ID"]


def earlier_run() -> RunFolder | None:
    """The run that this command had before the requeue. The user's file may name another by now."""
    with contextlib.suppress(OSError):
        run = RunFolder(Path(_note().read_text(encoding="utf-8")))
        return run if is_requeued(run) else None
    return None


def remember(run: RunFolder) -> None:
    if "SLURM_JOB_ID" in os.environ:
        with contextlib.suppress(OSError):  # the user's file then has to do
            atomic.write_text(_note(), str(run.path))


def forget() -> None:
    with contextlib.suppress(OSError):
        _note().unlink()


@contextlib.contextmanager
def requeued_at_the_limit(job_id: str) -> Iterator[None]:
    """For a stage that has nothing to save, and simply starts again in the next job."""
    limit, over = TimeLimit(job_id, None), threading.Event()

    def watch() -> None:
        while not over.wait(1):
            if limit.seconds_left() < 10:
                with contextlib.suppress(slurm.SlurmError):
                    # Only if it had less than a whole job's time, or this might never end.
                    if first_left < limit.whole * 0.75:
                        slurm.requeue(job_id)
                return

    first_left = limit.seconds_left()
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        over.set()


def _note() -> Path:
    job = [os.environ.get(name) for name in ("SLURM_CLUSTER_NAME", "SLURM_JOB_ID")]
    name = hashlib.sha256(repr([job, Path.cwd(), sys.argv[1:]]).encode()).hexdigest()[:16]
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "launcher", name)
