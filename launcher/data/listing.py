"""The files of a folder or hub dataset, by name, before anything is chosen from them."""

import os
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path, PurePath

from launcher.data import formats

CARDS = ("README.md", ".huggingface.yaml")
_METADATA = (
    *("config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json"),
    "state.json",
)
_BOOKKEEPING = ("_temporary", "_delta_log", "_spark_metadata")
_OTHER_PACKING = re.compile(r"\.(zstd?|xz|bz2|lz4)$", re.I)


@dataclass(frozen=True)
class Listing:
    names: list[str]
    """Relative, and in natural order."""
    cards: dict[str, str]
    """The text of those that may declare subsets and splits."""
    fetch: Callable[[list[str]], list[Path]]

    @classmethod
    def of(cls, names: Collection[str], fetch: Callable[[list[str]], list[Path]]) -> "Listing":
        cards = _cards(fetch([name for name in CARDS if name in names]))
        return cls(sorted(filter(_is_visible, names), key=natural), cards, fetch)

    @classmethod
    def of_folder(cls, folder: Path, ours: Collection[Path] = ()) -> "Listing":
        """`ours` are folders that the launcher writes, which may lie inside."""
        names = [name for name in CARDS if (folder / name).is_file()]
        # A card may name files behind a link. Without one, `latest` would double what it names.
        links = bool(_cards(folder / name for name in names))
        for parent, folders, files in os.walk(folder, onerror=_raise, followlinks=links):
            place, real = Path(parent), Path(parent).resolve()
            prefix = "" if place == folder else f"{place.relative_to(folder)}/"
            names += [prefix + name for name in files]
            folders[:] = [
                name
                for name in folders
                if _is_visible(f"{name}/file")
                and place / name not in ours
                and not real.is_relative_to((place / name).resolve())
            ]
            names += [
                f"{prefix}{one}/" for one in folders if not links and (place / one).is_symlink()
            ]
        return cls.of(set(names), lambda chosen: [folder / name for name in chosen])


def natural(name: str) -> list[str | int]:
    """Sorts `part2` before `part10`."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", name))]


def data_files(names: Iterable[str]) -> list[str]:
    """Those that we can read, in natural order."""
    return sorted((name for name in names if is_data(name) and is_readable(name)), key=natural)


def is_data(name: str) -> bool:
    """Packed in a way that we cannot read, it is still part of its split."""
    is_rows = ending(name) in formats.SUFFIXES and not name.endswith("/")
    return is_rows and PurePath(name).name not in _METADATA and _is_visible(name)


def is_readable(name: str) -> bool:
    return not _OTHER_PACKING.search(name)


def is_description(name: str) -> bool:
    """It tells of the data, so nobody misses it among the rows."""
    own = PurePath(name).name
    return own in _METADATA or own.upper().startswith(
        ("README", "LICENSE", "_SUCCESS", "PARTITION.YAML")
    )


def ending(name: str) -> str:
    return formats.suffix(Path(_OTHER_PACKING.sub("", name)))


def some(names: Iterable[str], most: int = 12) -> str:
    every = list(dict.fromkeys(names))
    return ", ".join(every[:most]) + f" and {len(every) - most:,} more" * (len(every) > most)


def _is_visible(name: str) -> bool:
    parts = PurePath(name).parts
    is_hidden = any(part.startswith((".", "/")) for part in parts)
    return not is_hidden and not any(p.startswith("__") or p in _BOOKKEEPING for p in parts[:-1])


def _cards(paths: Iterable[Path]) -> dict[str, str]:
    texts = {path.name: path.read_text("utf-8-sig", "replace") for path in paths}
    return {name: text for name, text in texts.items() if re.search(r"\bconfigs\W?\s*:", text)}


def _raise(error: OSError) -> None:
    if Path(error.filename).name != "lost+found":
        raise error
