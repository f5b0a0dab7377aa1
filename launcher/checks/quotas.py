"""What quotas leave of a disk's free space."""

import os
import re
import stat
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from launcher.errors import is_out_of_room

_PATIENCE = 5
# Used, soft limit, hard limit and grace time: first for KiB, and then for files.
_ROW = re.compile(r"\s(\d+)\*?\s+\d+\s+(\d+)\s+\S+\s+(\d+)\*?\s+\d+\s+(\d+)\s+\S+\s*$", re.M)


@dataclass(frozen=True)
class Quota:
    owner: str
    free: int | None
    free_files: int | None


def refusal(folder: Path) -> str | None:
    """Why not even a small file can be written there. This finds a spent quota on any disk."""
    try:
        with tempfile.TemporaryFile(dir=folder, prefix=".", buffering=0) as file:
            file.write(bytes(4096))
            os.fsync(file.fileno())  # NFS reports a quota only now.
    except OSError as error:
        return error.strerror if is_out_of_room(error) else None
    return None


def of_lustre(folder: Path) -> Iterator[Quota]:
    """The hard limits on new files in the folder. A soft limit may be passed for days."""
    status = folder.stat()
    group = status.st_gid if status.st_mode & stat.S_ISGID else os.getegid()
    owners = {"user": str(os.geteuid()), "group": str(group)}
    if project := re.match(r"\s*([1-9]\d*) P ", _lfs("project", "-d", str(folder))):
        owners["project"] = project[1]
    for kind, number in owners.items():
        if row := _ROW.search(_lfs("quota", f"-{kind[0]}", number, str(folder))):
            used, limit, files, most_files = map(int, row.groups())
            yield Quota(
                f"{kind} {number}",
                max(limit - used, 0) * 1024 if limit else None,
                max(most_files - files, 0) if most_files else None,
            )


def _lfs(*words: str) -> str:
    try:
        done = subprocess.run(
            ["lfs", *words],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PATIENCE,
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return "" if done.returncode else done.stdout
