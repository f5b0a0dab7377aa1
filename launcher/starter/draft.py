"""A config that is yet to be written, with what its reader should know of each line."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal


@dataclass(frozen=True)
class Line:
    key: str
    """Dotted, as `train.batch_size`."""
    value: Any
    """Any JSON value."""
    comment: str = ""
    todo: str = ""
    """What the user must decide or fill in. It is written as a marked comment above the line."""
    off: bool = False
    """Whether the line is written as a comment."""


@dataclass(frozen=True)
class Fate:
    """What became of a key of another trainer's config."""

    key: str
    fate: Literal["carried", "needless", "lost"]
    note: str = ""


@dataclass
class Draft:
    heading: str
    lines: list[Line]
    fates: list[Fate] = field(default_factory=list)
    """The lost ones are listed at the end of the file too."""
    notes: list[str] = field(default_factory=list)
    """Printed, and not written."""

    def with_fate(self, fate: str) -> list[str]:
        """A line for each note, with the keys that share it."""
        keys: dict[str, list[str]] = {}
        for one in self.fates:
            if one.fate == fate:
                keys.setdefault(one.note, []).append(one.key)
        return [f"{', '.join(own)}: {note}".removesuffix(": ") for note, own in keys.items()]


def path_from(folder: Path, path: str | Path) -> str:
    """A path from the working directory, as a config in this folder must name it.

    It is relative if it was given so or lies in the folder, so that both can move together.
    """
    given = Path(os.path.expanduser(path))  # noqa: PTH111  # It leaves an unknown ~user as it is.
    whole = given.absolute()
    if ".." in whole.parts:  # The loader would cancel them by name, whatever links lie between.
        last = len(whole.parts) - whole.parts[::-1].index("..")
        whole = Path(*whole.parts[:last]).resolve().joinpath(*whole.parts[last:])
    folder = folder.resolve()
    relative = os.path.relpath(whole, folder)
    if whole.is_relative_to(folder):
        return "." if relative == "." else f"./{relative}"
    shares_nothing = os.path.commonpath([whole, folder]) == whole.anchor
    return str(whole) if given.is_absolute() or shares_nothing else relative
