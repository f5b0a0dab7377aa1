"""Which files of a folder or hub data set make up a split, by the usual names."""

import re
from collections.abc import Iterable
from pathlib import Path

from launcher.data import formats
from launcher.errors import InputError, did_you_mean

_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev", "eval"),
    "test": ("test", "testing"),
}
_SPLIT_BY_WORD = {word: split for split, words in _WORDS.items() for word in words}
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
        if split in _WORDS:
            return [file for file in files if split_of(file) == split]
        word = _any_word([split])
        by_own_name = [file for file in files if word.search(Path(file).name)]
        return by_own_name or [file for file in files if word.search(file)]

    if split is None and side == "eval":
        return named("validation") or named("test") or files
    others = [file for file in files if split_of(file) in ("train", None)]
    if split is None or (split == "train" and others == files):
        mixed = [file for file in files if _any_word(_WORDS["train"]).search(Path(file).name)]
        return others or mixed or files
    if not named(split):
        raise InputError(f'{where}: no file is named for the split "{split}": {files[0]}, ...')
    return named(split)


def split_of(file: str) -> str | None:
    """The last split in the file's own name, else that of the nearest folder that names one."""
    name, *folders = (
        [_SPLIT_BY_WORD[word] for word in _any_word(_SPLIT_BY_WORD).findall(part.casefold())]
        for part in reversed(Path(file).parts)
    )
    return name[-1] if name else next((one[0] for one in folders if len(set(one)) == 1), None)


def _any_word(words: Iterable[str]) -> re.Pattern[str]:
    return re.compile(f"(?<![a-z])({'|'.join(map(re.escape, words))})(?![a-z])", re.I | re.A)
