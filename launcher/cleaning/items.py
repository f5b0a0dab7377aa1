"""What `clean` tells of each thing that takes room."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, computed_field

from launcher import manifest

Kind = Literal["checkpoints", "merged", "cache"]


class Removable(BaseModel):
    kind: Kind
    path: Path
    bytes: int
    kept: str | None = None
    """Why it stays."""
    deleted: bool = False


class Cleaning(BaseModel):
    """What `clean --json` prints."""

    items: list[Removable]
    run_bytes: dict[str, int]
    """The whole size of each run before anything was deleted, by its path."""
    errors: list[str] = []

    @property
    def going(self) -> list[Removable]:
        return [item for item in self.items if not item.kept]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def freeable_bytes(self) -> int:
        return sum(item.bytes for item in self.going)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def freed_bytes(self) -> int:
        return sum(item.bytes for item in self.items if item.deleted)


def size(folder: Path, names: Iterable[str] | None = None) -> int:
    """Of these files in it, or of all. Links in it are not followed."""
    total = 0
    for name in manifest.names(folder) if names is None else names:
        with suppress(OSError):
            total += os.lstat(folder / name).st_size
    return total
