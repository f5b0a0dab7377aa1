"""Which files of a folder or hub data set make up a split, by the usual names."""

import re
from pathlib import Path

from launcher.data import formats
from launcher.errors import InputError, did_you_mean

_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev", "eval"),
    "test": ("test", "testing"),
}
_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")


def natural(name: str) -> list[str | int]:
    """Sorts `part2` before `part10`."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", name))]


def data_files(names: list[str]) -> list[str]:
    return sorted(
        (
            name
            for name in names
            if formats.suffix(Path(name)) in formats.SUFFIXES
            and Path(name).name not in _METADATA
            and not any(part.startswith((".", "__")) for part in Path(name).parts)
        ),
        key=natural,
    )


def choose(where: str, splits: list[str], split: str | None, side: str) -> str:
    """One of the splits that a data set declares."""
    usual = _WORDS["train"] if side == "train" else _WORDS["validation"] + _WORDS["test"]
    for name in [split] if split else usual:
        if name in splits:
            return name
    raise InputError(
        f'{where}: has no split "{split or side}", only {", ".join(splits)}.'
        f"{did_you_mean(split or '', splits)} Choose one with {{path: ..., split: NAME}}."
    )


def by_name(where: str, files: list[str], split: str | None, side: str) -> list[str]:
    """The split's files, where only their names can tell."""

    def named(split: str) -> list[str]:
        words = "|".join(map(re.escape, _WORDS.get(split, (split,))))
        return [file for file in files if re.search(f"(?<![a-z])({words})(?![a-z])", file, re.I)]

    held_out = named("validation") + named("test")
    if split is None and side == "eval":
        return named("validation") or named("test") or files
    if split is None or (split == "train" and not held_out):
        train = named("train")
        return [file for file in files if file in train or not (train and file in held_out)]
    if not named(split):
        raise InputError(f'{where}: no file is named for the split "{split}": {files[0]}, ...')
    return named(split)
