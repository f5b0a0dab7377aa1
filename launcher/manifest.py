"""The list of the files that we wrote into a folder, by which we know them from all others."""

import hashlib
import os
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import xxhash
from pydantic import BaseModel, ValidationError, field_validator

from launcher import atomic

NAME = ".manifest"
"""Hidden and without a suffix, so that no reader of the folder takes it for data or settings."""
ALWAYS_HASHED = 16 * 2**20
"""A larger file is read again only if the file system says that it was touched."""
_TRUSTS_TIMES: ContextVar[bool] = ContextVar("trusts_times", default=False)


class FileEntry(BaseModel):
    size: int
    xxh128: str
    stamp: tuple[int, int] | None = None
    """A large file's mtime and ctime when it was hashed. No program can set the second."""


class Manifest(BaseModel):
    format: Literal[1] = 1
    kind: str
    """What the folder is, such as `adapter` or `tokens`."""
    about: dict[str, str] = {}
    """Fingerprints of what it was made from."""
    files: dict[str, FileEntry]
    """By path within the folder."""

    @field_validator("files")
    @classmethod
    def _inside(cls, files: dict[str, FileEntry]) -> dict[str, FileEntry]:
        if not are_inside(files):
            raise ValueError("lists a file outside its folder")
        return files


@dataclass
class Survey:
    """A folder as it is now, against what we wrote into it."""

    folder: Path
    sizes: dict[str, int] = field(default_factory=dict)
    """Of each file that we wrote."""
    missing: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    foreign: list[str] = field(default_factory=list)
    about: dict[str, str] = field(default_factory=dict)
    hashed: bool = True
    """Without a manifest, a change may go unseen."""

    @property
    def untouched(self) -> list[str]:
        return [name for name in self.sizes if name not in (*self.missing, *self.changed)]


def are_inside(names: Iterable[str]) -> bool:
    return not any(Path(name).is_absolute() or ".." in Path(name).parts for name in names)


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def names(folder: Path) -> Iterator[str]:
    """The files and links under a folder, but for its manifest. Links are not followed."""
    for parent, folders, files in os.walk(folder):
        links = [name for name in folders if Path(parent, name).is_symlink()]
        for name in sorted(files + links):
            if (path := Path(parent, name).relative_to(folder).as_posix()) != NAME:
                yield path


def write(folder: Path, kind: str, only: Iterable[str] | None = None, **about: str) -> Manifest:
    """List all that the folder holds, or `only` these files."""

    def entry(name: str) -> tuple[str, FileEntry]:
        about = (path := folder / name).stat()
        stamp = _stamp(about) if about.st_size > ALWAYS_HASHED else None
        return name, FileEntry(size=about.st_size, stamp=stamp, xxh128=digest(path))

    with ThreadPoolExecutor(4) as pool:
        files = dict(pool.map(entry, names(folder) if only is None else only))
    manifest = Manifest(kind=kind, about=about, files=files)
    store(folder, manifest)
    return manifest


def read(folder: Path) -> Manifest | None:
    """Nothing if the folder has no manifest, or a damaged one."""
    try:
        return Manifest.model_validate_json((folder / NAME).read_bytes())
    except (OSError, ValidationError):
        return None


def missing(folder: Path, manifest: Manifest) -> list[str]:
    return [name for name in manifest.files if not os.path.lexists(folder / name)]


@contextmanager
def trusting_times() -> Iterator[None]:
    """In this block, a file that has its size and is no newer than its manifest is not read.

    That is for a look at many folders, and never for deciding what to use or to delete.
    """
    token = _TRUSTS_TIMES.set(True)
    try:
        yield
    finally:
        _TRUSTS_TIMES.reset(token)


def changed(folder: Path, manifest: Manifest) -> list[str]:
    """The listed files that hold something else now, be it by an edit or by damage."""
    found, touched, trusted_until = [], False, 0
    if _TRUSTS_TIMES.get():
        with suppress(OSError):
            trusted_until = (folder / NAME).stat().st_mtime_ns
    for name, entry in manifest.files.items():
        path = folder / name
        if not path.is_file():
            found += [name] * os.path.lexists(path)
        elif (about := path.stat()).st_size != entry.size:
            found.append(name)
        elif (stamp := _stamp(about)) != entry.stamp and stamp[0] > trusted_until:
            if digest(path) != entry.xxh128:
                found.append(name)
            elif entry.size > ALWAYS_HASHED:
                entry.stamp, touched = stamp, True
    # A new manifest would be newer than a changed file, which would then be trusted.
    if touched and not (found or trusted_until) and (folder / NAME).is_file():
        # After a copy or a chmod, only the first check is slow. The folder may be read-only.
        with suppress(OSError):
            store(folder, manifest)
    return found


def holds(folder: Path, manifest: Manifest) -> bool:
    return not (missing(folder, manifest) or changed(folder, manifest))


def foreign(folder: Path, own: Collection[str]) -> list[str]:
    """What the folder holds besides. We write no links, so every link is someone else's."""
    with suppress(OSError), os.scandir(folder) as listing:  # Most folders are flat, and ours alone.
        listed = {NAME, *own}
        if all(one.name in listed and one.is_file(follow_symlinks=False) for one in listing):
            return []
    found = [name for name in names(folder) if name not in own or (folder / name).is_symlink()]
    known = {folder / parent for name in (*own, *found) for parent in Path(name).parents}
    inner = (Path(parent, name) for parent, folders, _ in os.walk(folder) for name in folders)
    bare = (path for path in inner if path not in known and not path.is_symlink())
    return found + [f"{path.relative_to(folder)}/" for path in bare]


def survey(folder: Path, manifest: Manifest) -> Survey:
    return Survey(
        folder,
        {name: entry.size for name, entry in manifest.files.items()},
        missing(folder, manifest),
        changed(folder, manifest),
        foreign(folder, manifest.files),
        manifest.about,
    )


def survey_as(kind: str, folder: Path) -> Survey:
    """In a folder that is not one of ours of this kind, everything is foreign."""
    written = read(folder)
    if written and written.kind == kind:
        return survey(folder, written)
    return Survey(folder, foreign=sorted(path.name for path in folder.glob("*")))


def remove(folder: Path, own: Iterable[str]) -> None:
    """Delete these files, the manifest, and the folders that this leaves empty.

    No link is deleted or followed, be it the folder itself.
    """
    if folder.is_symlink():
        return
    paths = [folder / name for name in own]
    parents = {parent for path in paths for parent in path.parents if folder in parent.parents}
    links = [parent for parent in parents if parent.is_symlink()]

    def is_linked(path: Path) -> bool:
        return path.is_symlink() or any(map(path.is_relative_to, links))

    # The manifest goes last, so that a removal which is cut short can be finished.
    for path in [*paths, *[folder / NAME] * bool(read(folder))]:
        if path.is_file() and not is_linked(path):
            path.unlink(missing_ok=True)
    for parent in [*sorted(parents, reverse=True), folder]:
        with suppress(OSError):
            if not is_linked(parent):
                parent.rmdir()


def _stamp(about: os.stat_result) -> tuple[int, int]:
    return about.st_mtime_ns, about.st_ctime_ns


def store(folder: Path, manifest: Manifest) -> None:
    atomic.write_text(folder / NAME, manifest.model_dump_json(indent=1, exclude_none=True) + "\n")
