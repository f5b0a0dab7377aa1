"""The output folder: where it may lie, when it is done already, and how it is swapped in."""

import ctypes
import glob
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from launcher import atomic
from launcher.errors import InputError, RunError, is_out_of_room
from launcher.merging.headers import weight_files
from launcher.merging.inputs import Job
from launcher.merging.report import Report, read_complete

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def finished(job: Job) -> Report | None:
    """The report of this very merge, if it is done. Refuses an output that must not be written."""
    output = job.output
    _protect_inputs(job)
    if output.exists() and not output.is_dir():
        raise InputError(f"{output} is a file. Choose another --output.")
    parent = next(folder for folder in output.parents if folder.exists())
    report = read_complete(output)
    same = report is not None and report.fingerprint == job.fingerprint
    if report and same and (report.logits or not job.options.compare):
        return report
    if not job.replace and output.exists() and any(output.iterdir()):
        state = "holds a merge of other inputs or options" if report else "is not a finished merge"
        raise InputError(
            f"{output} exists, and {'was made without --compare' if same else state}. Choose "
            "another --output, or add --replace: it goes only once the new merge is checked."
        )
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise InputError(
            f"{parent} is not a folder that you can write to. Choose another --output."
        )
    return None


def _protect_inputs(job: Job) -> None:
    inputs = {job.base.path: "the base"} | {a.folder: "the adapter" for a in job.adapters}
    # A folder of links is only as safe as what they point to.
    inputs |= dict.fromkeys(weight_files(job.base.path), "the base")
    inputs |= {adapter.weights: "the adapter" for adapter in job.adapters}
    inputs |= {a.run.checkpoints: "the run's checkpoints" for a in job.adapters if a.run}
    for path, what in inputs.items():
        if path.resolve().is_relative_to(job.output) or job.output.is_relative_to(path.resolve()):
            raise InputError(
                f"The output {job.output} would write over or into {what}, {path}. "
                "Choose another --output."
            )
    if job.replace and Path.cwd().is_relative_to(job.output):
        raise InputError(f"{job.output} holds the working directory, so it is not replaced.")


@contextmanager
def claimed(output: Path) -> Iterator[None]:
    """Keep other merges away from `output`, and clear up after one that was killed."""
    output.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(output.with_name(f".{output.name}.lock")).acquire(timeout=0)
    except Timeout:
        raise RunError(f"Another merge is writing {output}. Wait for it to end.") from None
    with lock:
        if _aside(output).exists() and not output.exists():
            _aside(output).rename(output)
        for folder in _leftovers(output):
            shutil.rmtree(folder, ignore_errors=True)
        yield


def tidy(output: Path) -> None:
    """A merge may have been killed after its swap, with the earlier output still on the disk."""
    if _leftovers(output):
        with suppress(RunError, OSError), claimed(output):
            pass


def _leftovers(output: Path) -> list[Path]:
    partials = output.parent.glob(f".{glob.escape(output.name)}.{'[0-9a-f]' * 8}.partial")
    return list(filter(Path.exists, [*partials, _aside(output)]))


@contextmanager
def staged(output: Path) -> Iterator[Path]:
    """Yield a hidden folder, which takes the place of `output` if the block succeeds."""
    partial = atomic.partial_path(output)
    try:
        partial.mkdir()
        yield partial
        for path in [*partial.rglob("*"), partial]:
            atomic.sync(path)
        if not output.exists():
            partial.rename(output)
        elif not _exchange(partial, output):
            # Between these two, `claimed` would put the earlier output back.
            output.rename(_aside(output))
            partial.rename(output)
        atomic.sync(output.parent)
        shutil.rmtree(_aside(output), ignore_errors=True)
    except OSError as error:
        if not is_out_of_room(error):
            raise
        raise RunError(
            f"There is no room for {output}: {error.strerror}. Nothing was changed. Free some "
            "space, or choose another --output."
        ) from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _aside(output: Path) -> Path:
    return output.with_name(f".{output.name}.earlier")


def _exchange(one: Path, other: Path) -> bool:
    """Swap two folders in one step. NFS and Lustre cannot."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None)
    paths = (_AT_FDCWD, os.fsencode(one), _AT_FDCWD, os.fsencode(other))
    return swap is not None and swap(*paths, _RENAME_EXCHANGE) == 0
