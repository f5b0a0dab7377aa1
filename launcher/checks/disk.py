"""Whether the run folder can be written, and whether the nodes will see what they need."""

import os
import re
import shutil
from pathlib import Path

import psutil

from launcher.checks import quotas
from launcher.config.fields import format_size
from launcher.errors import InputError

_OF_ONE_MACHINE = re.compile(r"tmpfs|ramfs|overlay|ext[234]|xfs|btrfs|zfs|f2fs")
_FEWEST_FILES = 20
"""No run does with fewer."""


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
    nearest, advice = _existing(output), "Free some, or choose another disk."
    usage = shutil.disk_usage(nearest)
    # Some network file systems report no size at all.
    rooms = {str(nearest): usage.free} if usage.total else {}
    kinds = _kinds()
    if nearest.is_dir() and kinds.get(_mount(nearest, kinds)) == "lustre":
        for quota in quotas.of_lustre(nearest):
            name = f"the quota of {quota.owner} on {nearest}"
            if quota.free_files is not None and quota.free_files < _FEWEST_FILES:
                raise InputError(
                    f"{key}: {name} allows only {quota.free_files} more files. {advice}"
                )
            if quota.free is not None:
                rooms[name] = quota.free
    for name, free in rooms.items():
        if needed > free and needed - sum(p.lstat().st_size for p in output.rglob("*")) > free:
            raise InputError(
                f"{key}: the run needs about {format_size(needed)}, but {name} has "
                f"{format_size(free)} free. {advice}"
            )
    if cause := quotas.refusal(nearest):
        raise InputError(f"{key}: no file can be written in {nearest}: {cause}. {advice}")


def _kinds() -> dict[Path, str]:
    return {Path(one.mountpoint): one.fstype for one in psutil.disk_partitions(all=True)}


def _mount(path: Path, kinds: dict[Path, str]) -> Path:
    real = path.resolve()
    return next((folder for folder in (real, *real.parents) if folder in kinds), Path("/"))


def unshared(paths: dict[str, list[Path]]) -> list[str]:
    """Warnings for what lies on a disk of this machine alone. It may be exported, so no error."""
    kinds = _kinds()
    local: dict[Path, list[str]] = {}
    for name, group in paths.items():
        for path in map(Path.resolve, group):
            if _OF_ONE_MACHINE.fullmatch(kinds.get(mount := _mount(path, kinds), "")):
                local.setdefault(mount, []).append(f"{name} ({path})")
                break
    return [
        f"The disk at {mount} ({kinds[mount]}) belongs to this machine, so compute nodes may not "
        f"see {', '.join(names)}. Unless it is exported to them, use a shared file system."
        for mount, names in local.items()
    ]
