"""Entries of the token cache: whether each is unused, and deleting it."""

import os
import time
from contextlib import suppress
from pathlib import Path

from launcher import locks, manifest
from launcher.cleaning.items import Removable, size
from launcher.cleaning.needs import Needs
from launcher.errors import RunError
from launcher.runs import cache_users
from launcher.runs.folder import RunFolder

_DAY = 86400


def entries(cache: Path) -> list[Path]:
    """Their files are not read, which would count as using them."""
    named = (path for path in cache.glob("*") if cache_users.ENTRY.fullmatch(path.name))
    marks = (manifest.NAME, "cache.json")
    return sorted(path for path in named if any(os.path.lexists(path / name) for name in marks))


def look(entry: Path, needs: Needs, unused_days: float) -> Removable:
    kept = _why_it_stays(entry, needs, unused_days)
    return Removable(kind="cache", path=entry, bytes=size(entry), kept=kept)


def delete(entry: Path) -> None:
    """An entry that has lost some of its files is tokenized again, like one that is gone."""
    from launcher.migrations import tokens as released  # It needs numpy.

    try:
        with locks.held(entry.with_suffix(".lock"), wait=False, warn=None):
            written = manifest.read(entry) or released.adopt(entry)
            if not (written and written.kind == "tokens"):
                raise RunError("nothing lists the files that the launcher wrote there")
            manifest.remove(entry, manifest.survey(entry, written).untouched)
    except locks.Busy:
        raise RunError("it is being written") from None
    for user in cache_users.of(entry.parent):
        with suppress(OSError):
            is_stale = user.entry == entry and user.run and not RunFolder(user.run).state.exists()
            if is_stale and not user.note.is_symlink():
                user.note.unlink()


def _why_it_stays(entry: Path, needs: Needs, unused_days: float) -> str | None:
    if entry.is_symlink():
        return "it is a link"
    if entry.stat().st_uid != os.getuid():
        return "it is another user's"
    if reason := needs.of_entry(entry):
        return reason
    # Not every user leaves a note: `prepare`, an earlier release, or one who may only read.
    files = [(entry / name).lstat() for name in manifest.names(entry)]
    times = [max(file.st_atime, file.st_mtime) for file in files]
    times += [user.since for user in cache_users.of(entry.parent) if user.entry == entry]
    days = max(time.time() - max(times, default=0), 0) / _DAY
    if days < unused_days:
        when = f"{days:.0f} days ago" if days >= 2 else "in the last two days"
        return f"it was used {when}; see --unused-days"
    return None
