"""Which runs use an entry of the token cache. A cache is shared by runs in any number of folders.

Each run leaves a note with its path beside the entry. One file for each needs no lock, and no
permission beyond that to write an entry.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import xxhash

from launcher import atomic

ENTRY = re.compile(r"[0-9a-f]{32}(-\d+)?")
_NOTE = re.compile(rf"\.(?P<entry>{ENTRY.pattern})\.user-(?P<run>[0-9a-f]{{16}})")


@dataclass(frozen=True)
class CacheUser:
    note: Path
    entry: Path
    run: Path | None
    """None if the note cannot be read."""
    since: float


def note(entry: Path, run: Path) -> None:
    """A cache may be read-only. Its owner then goes by when the entry was last read."""
    if ENTRY.fullmatch(entry.name) and not entry.is_relative_to(run):
        with suppress(OSError):
            path = os.fsencode(run)
            atomic.write_bytes(entry.with_name(f".{entry.name}.user-{_hash(path)}"), path)


def of(cache: Path) -> Iterator[CacheUser]:
    for path in cache.glob(".*.user-*"):
        if name := _NOTE.fullmatch(path.name):
            content = b""
            with suppress(OSError):
                content = path.read_bytes()
            run = Path(os.fsdecode(content)) if _hash(content) == name["run"] else None
            with suppress(FileNotFoundError):
                yield CacheUser(path, cache / name["entry"], run, path.lstat().st_mtime)


def _hash(path: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(path)
