"""What can be known of an output without a manifest, from the sizes and times of its files."""

from pathlib import Path

from launcher import manifest
from launcher.manifest import Survey

_SLOWEST_COPY = 10**7
"""Bytes a second."""


def survey(folder: Path, sizes: dict[str, int], last: Path) -> Survey:
    """`last` was written at the end, so a file that is newer than it has been edited."""
    found = {name: (folder / name).stat() for name in sizes if (folder / name).is_file()}
    # `cp -r` gives every file a new time, in any order.
    slack = 1 + sum(sizes.values()) / _SLOWEST_COPY
    ended = last.stat().st_mtime + slack if last.is_file() else float("inf")
    return Survey(
        folder,
        sizes,
        missing=[name for name in sizes if name not in found],
        changed=[n for n, now in found.items() if now.st_size != sizes[n] or now.st_mtime > ended],
        foreign=manifest.foreign(folder, sizes),
        hashed=False,
    )
