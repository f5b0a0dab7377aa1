"""Records on disk. Each is written twice, so that one damaged file loses nothing."""

import errno
import json
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from launcher import atomic
from launcher.errors import InputError
from launcher.privacy import EVERYONE, Readers

Record = TypeVar("Record", bound=BaseModel)
Content = TypeVar("Content")

SPARE = ".spare"


def copies(path: Path) -> tuple[Path, Path]:
    return path, path.parent / SPARE / path.name


def write(path: Path, record: BaseModel, readers: Readers = EVERYONE) -> None:
    for copy in reversed(copies(path)):
        atomic.write_bytes(copy, record.model_dump_json(indent=2).encode() + b"\n", readers)


def read(path: Path, kind: type[Record]) -> Record | None:
    """Nothing if no copy is intact, just as if the record had never been written."""
    for copy in copies(path):
        content = _content(copy)
        with suppress(ValidationError):
            return kind.model_validate_json(content)
        known = kind.model_fields.get("format")
        version = (_parsed(content) or {}).get("format")
        if known and isinstance(version, int) and version > known.default:
            raise InputError(f"{copy} was written by a newer launcher. Use that for this folder.")
    return None


def keep_twice(path: Path) -> None:
    """Give an intact record its spare copy, if that is lost or was never written."""
    spare = copies(path)[1]
    if intact_copy(path) == path and _parsed(_content(spare)) is None:
        atomic.write_bytes(spare, _content(path), Readers.of([path], spare))


def remove(path: Path) -> None:
    for copy in copies(path):
        copy.unlink(missing_ok=True)


def intact_copy(path: Path) -> Path | None:
    return next((copy for copy in copies(path) if _parsed(_content(copy)) is not None), None)


def damaged(folder: Path) -> Iterator[Path]:
    """The folder's records whose first copy is lost."""
    found = (*folder.glob("*.json"), *folder.glob(f"{SPARE}/*.json"))
    paths = sorted({folder / path.name for path in found})
    for path in paths:
        with suppress(PermissionError):  # One that quotes rows may be private.
            if intact_copy(path) != path:
                yield path


def afresh(read: Callable[[], Content]) -> Content:
    """On NFS, a read fails if another host replaces the file meanwhile. The next finds the new."""
    for pause in (0, 0.1, 0.5, 2):
        try:
            return read()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
            time.sleep(pause)
    return read()


def _content(path: Path) -> bytes:
    try:
        return afresh(path.read_bytes)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return b""


def _parsed(content: bytes) -> dict[str, object] | None:
    with suppress(ValueError):
        return value if isinstance(value := json.loads(content), dict) else None
    return None
