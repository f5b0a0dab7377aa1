"""Putting a merge in its place, so that a kill or a full disk leaves the earlier one whole."""

import ctypes
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from launcher import atomic, locks, manifest
from launcher.artifacts.damage import is_weights
from launcher.errors import InputError, RunError, is_out_of_room
from launcher.merging import replacing
from launcher.merging.inputs import MergeJob
from launcher.merging.report import KIND, REPORT_FILE, survey
from launcher.migrations import merges

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_BLOCK = 2**24


@contextmanager
def claimed(output: Path) -> Iterator[None]:
    """Keep other merges away from `output`, and clear up after one that was killed."""
    with ExitStack() as held:
        try:
            held.enter_context(locks.held(_lock(output), wait=False))
        except locks.Busy:
            raise RunError(f"Another merge is writing {output}. Wait for it to end.") from None
        for folder in atomic.leftovers(output):
            shutil.rmtree(folder, ignore_errors=True)
        earlier = survey(aside := _aside(output))
        if earlier.sizes and not output.exists():
            aside.rename(output)
        elif earlier.sizes:
            manifest.remove(aside, [*earlier.untouched, *filter(is_weights, earlier.changed)])
        if output.exists() and os.path.lexists(aside):
            raise InputError(f"{aside} is in the way of replacing {output}. Move it.")
        yield


def tidy(output: Path) -> None:
    """A merge may have been killed after its swap, with the earlier output still on the disk."""
    if atomic.leftovers(output) or _aside(output).exists():
        with suppress(InputError, RunError, OSError), claimed(output):
            pass


@contextmanager
def staged(job: MergeJob) -> Iterator[Path]:
    """Yield a hidden folder, which takes the place of the output if the block succeeds."""
    output, partial = job.output, atomic.partial_path(job.output)
    # Taken first, so that an input which is edited during the merge leaves it out of date.
    about = {"fingerprint": job.fingerprint, "weights": job.weights_fingerprint}
    try:
        partial.mkdir()
        yield partial
        written = manifest.write(partial, KIND, None, **about)
        for path in [*partial.rglob("*"), partial]:
            atomic.sync(path)
        # Asked again, for the merge may have taken an hour.
        decision = replacing.decide(job)
        locks.confirm(_lock(output))
        if decision.restore and _fits(partial, written, decision):
            _restore(partial, written, output, decision.restore)
        else:
            _swap(partial, output, replacing.removable(job))
    except OSError as error:
        if not is_out_of_room(error):
            raise
        raise RunError(
            f"There is no room for {output}: {error.strerror}. Nothing was changed. Free some "
            "space, or choose another --output."
        ) from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _fits(partial: Path, written: manifest.Manifest, decision: replacing.Decision) -> bool:
    """The shards must be the same, and a file that was cut short the start of the new one."""
    found = decision.found
    return (
        set(filter(is_weights, found.sizes)) == set(filter(is_weights, written.files))
        and all(name in written.files for name in decision.restore)
        and (found.hashed or all(written.files[n].size == found.sizes[n] for n in decision.restore))
        and all(_starts_with(partial / name, found.folder / name) for name in decision.cut)
    )


def _starts_with(whole: Path, start: Path) -> bool:
    with whole.open("rb") as one, start.open("rb") as other:
        return all(one.read(len(part)) == part for part in iter(lambda: other.read(_BLOCK), b""))


def _restore(partial: Path, written: manifest.Manifest, output: Path, names: list[str]) -> None:
    # The manifest comes first. After a kill, the files that did not follow still count as lost.
    if listed := manifest.read(output):
        listed.files |= {name: written.files[name] for name in names}
        manifest.store(output, listed)
    else:
        merges.backdate([partial / name for name in names], output / REPORT_FILE)
    for name in names:
        (output / name).parent.mkdir(parents=True, exist_ok=True)
        (partial / name).replace(output / name)
    atomic.sync(output)


def _swap(partial: Path, output: Path, own: list[str]) -> None:
    if not output.exists():
        partial.rename(output)
    elif not _exchange(partial, output):
        # Between the first two, `claimed` would put the earlier output back.
        output.rename(_aside(output))
        partial.rename(output)
        _aside(output).rename(partial)
    atomic.sync(output.parent)
    manifest.remove(partial, own)
    # What has arrived there since it was checked belongs with the output.
    for name in list(manifest.names(partial)):
        if name not in own and not name.startswith(".nfs"):
            place = output / name
            place.parent.mkdir(parents=True, exist_ok=True)
            (partial / name).rename(f"{place}.earlier" if os.path.lexists(place) else place)


def _lock(output: Path) -> Path:
    return output.with_name(f".{output.name}.lock")


def _aside(output: Path) -> Path:
    return output.with_name(f".{output.name}.earlier")


def _exchange(one: Path, other: Path) -> bool:
    """Swap two folders in one step. NFS and Lustre cannot."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None)
    paths = (_AT_FDCWD, os.fsencode(one), _AT_FDCWD, os.fsencode(other))
    return swap is not None and swap(*paths, _RENAME_EXCHANGE) == 0
