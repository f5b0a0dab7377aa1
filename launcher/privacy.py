"""What is made from someone's data is readable by nobody who cannot read that data."""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_ACL = "system.posix_acl_access"


@dataclass(frozen=True)
class Readers:
    """Who may read, besides the owner."""

    everyone: bool = True
    group: int | None = None

    @classmethod
    def of(cls, sources: Iterable[Path], copy: Path) -> "Readers":
        """Those who can read all the sources. A folder that also holds the copy guards it too."""
        groups, around = set(), set(copy.resolve().parents)
        files = [path.resolve() for path in sources]
        for path in {*files, *(folder for file in files for folder in file.parents)} - around:
            try:
                status = path.stat()
            except OSError:
                return cls(everyone=False)
            needed = stat.S_IXOTH if stat.S_ISDIR(status.st_mode) else stat.S_IROTH
            if not status.st_mode >> 3 & needed:
                return cls(everyone=False)
            if not status.st_mode & needed:
                if _has_acl(path):  # The group's bits then speak of others than the group.
                    return cls(everyone=False)
                groups.add(status.st_gid)
        return cls(not groups, groups.pop() if len(groups) == 1 else None)

    def create(self, path: Path) -> None:
        """An empty file, which nobody else can open before it is filled."""
        path.touch(0o666 if self.everyone else 0o600 if self.group is None else 0o660)
        self.restrict(path)

    def restrict(self, *paths: Path) -> None:
        """Takes permissions away, and never adds one."""
        for path in () if self.everyone else paths:
            if self.group is not None and path.stat().st_gid != self.group:
                with suppress(OSError):
                    os.chown(path, -1, self.group)
            status = path.stat()
            denied = stat.S_IRWXO | stat.S_IRWXG * (status.st_gid != self.group)
            if status.st_mode & denied:
                path.chmod(stat.S_IMODE(status.st_mode) & ~denied)

    def restrict_all(self, folder: Path) -> None:
        if not self.everyone:
            self.restrict(folder, *(path for path in folder.rglob("*") if not path.is_symlink()))


EVERYONE = Readers()


def _has_acl(path: Path) -> bool:
    try:
        return _ACL in os.listxattr(path)
    except OSError:
        return False
