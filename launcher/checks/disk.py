"""Whether the run folder can be written, and whether the nodes will see what they need."""

import os
import re
import shutil
from pathlib import Path

import psutil

from launcher.config.fields import format_size
from launcher.errors import InputError

_OF_ONE_MACHINE = re.compile(r"tmpfs|ramfs|overlay|ext[234]|xfs|btrfs|zfs|f2fs")


def _existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if os.path.lexists(folder))


def require_writable(output: Path, key: str = "output") -> None:
    nearest = _existing(output)
    if not nearest.is_dir():
        raise InputError(f"{key}: {nearest} exists, and is not a folder.")
    # Root passes access() on /proc and /sys, which have no blocks.
    if not os.access(nearest, os.W_OK | os.X_OK) or nearest.parts[1:2] in (("proc",), ("sys",)):
        raise InputError(f"{key}: you cannot write to {nearest}. Choose another folder.")


def require_room(output: Path, needed: int, key: str = "output") -> None:
    """What an earlier attempt has written counts towards what is needed."""
    usage = shutil.disk_usage(_existing(output))
    # Some network file systems report no size at all.
    if not usage.total or needed <= usage.free:
        return
    written = sum(path.lstat().st_size for path in output.rglob("*"))
    if needed - written > usage.free:
        raise InputError(
            f"{key}: the run needs about {format_size(needed)}, but {_existing(output)} has "
            f"{format_size(usage.free)} free. Free some, or choose another disk."
        )


def unshared(paths: dict[str, list[Path]]) -> list[str]:
    """Warnings for what lies on a disk of this machine alone. It may be exported, so no error."""
    kinds = {Path(one.mountpoint): one.fstype for one in psutil.disk_partitions(all=True)}
    local: dict[Path, list[str]] = {}
    for name, group in paths.items():
        for path in map(Path.resolve, group):
            mount = next((folder for folder in (path, *path.parents) if folder in kinds), None)
            if mount and _OF_ONE_MACHINE.fullmatch(kinds[mount]):
                local.setdefault(mount, []).append(f"{name} ({path})")
                break
    return [
        f"The disk at {mount} ({kinds[mount]}) belongs to this machine, so compute nodes may not "
        f"see {', '.join(names)}. Unless it is exported to them, use a shared file system."
        for mount, names in local.items()
    ]
