"""Putting a folder in the place of an earlier one, so that a kill leaves one of the two whole."""

import ctypes
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from launcher import atomic, locks, manifest
from launcher.errors import InputError, RunError, is_out_of_room
from launcher.manifest import Survey

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@dataclass(frozen=True)
class Place:
    """Where an output goes."""

    path: Path
    writer: str
    """Such as `merge`."""
    survey: Callable[[Path], Survey]
    is_weights: Callable[[str], bool]
    """A file of weights that has changed is damaged, and no edit of the user's."""

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other writers away, and clear up after one that was killed."""
        output, aside = self.path, self._aside
        with ExitStack() as held:
            try:
                held.enter_context(locks.held(self._lock, wait=False))
            except locks.Busy:
                busy = f"Another {self.writer} is writing {output}. Wait for it to end."
                raise RunError(busy) from None
            for folder in atomic.leftovers(output):
                shutil.rmtree(folder, ignore_errors=True)
            earlier = self.survey(aside)
            if earlier.sizes and not output.exists():
                aside.rename(output)
            elif earlier.sizes:
                damaged = filter(self.is_weights, earlier.changed)
                manifest.remove(aside, [*earlier.untouched, *damaged])
            if output.exists() and os.path.lexists(aside):
                raise InputError(f"{aside} is in the way of replacing {output}. Move it.")
            yield

    def tidy(self) -> None:
        """A writer may have been killed in or after its swap."""
        if atomic.leftovers(self.path) or self._aside.exists():
            with suppress(InputError, RunError, OSError), self.claimed():
                pass

    @contextmanager
    def partial(self) -> Iterator[Path]:
        """A hidden folder beside it, which is gone after the block."""
        folder = atomic.partial_path(self.path)
        try:
            folder.mkdir()
            yield folder
        except OSError as error:
            if not is_out_of_room(error):
                raise
            raise RunError(
                f"There is no room for {self.path}: {error.strerror}. Nothing was changed. Free "
                "some space, or choose another --output."
            ) from None
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def seal(self, partial: Path, kind: str, about: dict[str, str]) -> manifest.Manifest:
        """List its files and get them onto the disk. Raises if the claim was lost meanwhile."""
        written = manifest.write(partial, kind, None, **about)
        for path in [*partial.rglob("*"), partial]:
            atomic.sync(path)
        locks.confirm(self._lock)
        return written

    def swap(self, partial: Path, own: list[str]) -> None:
        """`own` are the files of the earlier output, which are deleted."""
        output = self.path
        if not output.exists():
            partial.rename(output)
        elif not _exchange(partial, output):
            # Between the first two, `claimed` would put the earlier output back.
            output.rename(self._aside)
            partial.rename(output)
            self._aside.rename(partial)
        atomic.sync(output.parent)
        manifest.remove(partial, own)
        # What has arrived there since it was checked belongs with the output.
        for name in list(manifest.names(partial)):
            if name not in own and not name.startswith(".nfs"):
                place = output / name
                place.parent.mkdir(parents=True, exist_ok=True)
                (partial / name).rename(f"{place}.earlier" if os.path.lexists(place) else place)

    @property
    def _lock(self) -> Path:
        return self.path.with_name(f".{self.path.name}.lock")

    @property
    def _aside(self) -> Path:
        return self.path.with_name(f".{self.path.name}.earlier")


def _exchange(one: Path, other: Path) -> bool:
    """Swap two folders in one step. NFS and Lustre cannot."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None)
    paths = (_AT_FDCWD, os.fsencode(one), _AT_FDCWD, os.fsencode(other))
    return swap is not None and swap(*paths, _RENAME_EXCHANGE) == 0
