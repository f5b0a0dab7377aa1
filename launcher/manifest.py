"""The list of the files that we wrote into a folder, by which we know them from all others."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

import xxhash
from pydantic import BaseModel, ValidationError, field_validator

from launcher import atomic

NAME = ".manifest.json"
"""Hidden, so that no reader of the folder takes it for data or settings."""
ALWAYS_HASHED = 16 * 2**20
"""A larger file is read again only if the file system says that it was touched."""


class Entry(BaseModel):
    size: int
    xxh128: str
    stamp: tuple[int, int]
    """Its mtime and ctime when it was hashed. A program can set the first, but not the second."""


class Manifest(BaseModel):
    format: Literal[1] = 1
    kind: str
    """What the folder is, such as `adapter` or `tokens`."""
    files: dict[str, Entry]
    """By path within the folder."""

    @field_validator("files")
    @classmethod
    def _inside(cls, files: dict[str, Entry]) -> dict[str, Entry]:
        if any(Path(name).is_absolute() or ".." in Path(name).parts for name in files):
            raise ValueError("lists a file outside its folder")
        return files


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


def write(folder: Path, kind: str, only: Iterable[str] | None = None) -> Manifest:
    """List all that the folder holds, or `only` these files."""
    files = {
        name: Entry(
            size=(folder / name).stat().st_size,
            stamp=_stamp(folder / name),
            xxh128=digest(folder / name),
        )
        for name in (names(folder) if only is None else only)
    }
    manifest = Manifest(kind=kind, files=files)
    _store(folder, manifest)
    return manifest


def read(folder: Path) -> Manifest | None:
    """Nothing if the folder has no manifest, or a damaged one."""
    try:
        return Manifest.model_validate_json((folder / NAME).read_bytes())
    except (OSError, ValidationError):
        return None


def missing(folder: Path, manifest: Manifest) -> list[str]:
    return [name for name in manifest.files if not os.path.lexists(folder / name)]


def changed(folder: Path, manifest: Manifest) -> list[str]:
    """The listed files that hold something else now, be it by an edit or by damage."""
    found, touched = [], False
    for name, entry in manifest.files.items():
        path = folder / name
        if not os.path.lexists(path):
            continue
        if not path.is_file() or path.stat().st_size != entry.size:
            found.append(name)
        elif (stamp := _stamp(path)) != entry.stamp or entry.size <= ALWAYS_HASHED:
            if digest(path) != entry.xxh128:
                found.append(name)
            elif entry.size > ALWAYS_HASHED:
                entry.stamp, touched = stamp, True
    if touched and (folder / NAME).is_file():
        # After a copy or a chmod, only the first check is slow. The folder may be read-only.
        with suppress(OSError):
            _store(folder, manifest)
    return found


def holds(folder: Path, manifest: Manifest) -> bool:
    return not (missing(folder, manifest) or changed(folder, manifest))


def foreign(folder: Path, manifest: Manifest) -> list[str]:
    """What the folder holds besides. We write no links, so every link is someone else's."""
    return [n for n in names(folder) if n not in manifest.files or (folder / n).is_symlink()]


def remove(folder: Path, own: Iterable[str]) -> None:
    """Delete these files, the manifest, and the folders that this leaves empty, but no link."""
    paths = {folder / name for name in own} & {folder / name for name in names(folder)}
    # The manifest goes last, so that a removal which is cut short can be finished.
    for path in [*paths, folder / NAME]:
        if not path.is_symlink():
            path.unlink(missing_ok=True)
    emptied = {parent for path in paths for parent in path.parents if folder in parent.parents}
    for parent in [*sorted(emptied, reverse=True), folder]:
        with suppress(OSError):
            parent.rmdir()


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_mtime_ns, status.st_ctime_ns


def _store(folder: Path, manifest: Manifest) -> None:
    atomic.write_text(folder / NAME, manifest.model_dump_json(indent=1) + "\n")
