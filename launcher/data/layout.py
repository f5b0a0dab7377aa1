"""What `datasets` makes of a list of files and a card, and of a split's name with a slice.

It is shown a folder of empty files with the same names. So one way serves folders and the hub,
no shard is downloaded to learn its split, and no card can make it contact a host.
"""

import glob
import tempfile
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any, TypedDict

import yaml

from launcher import imports
from launcher.compat.datasets import matching_files, patterns_by_split, reader_of, subsets
from launcher.data import listing
from launcher.errors import did_you_mean

_CHOOSE_ROWS = ("filters", "nrows", "skiprows", "skipfooter", "comment")
_HARMLESS = ("data_files", "data_dir", "default", "description", "version", "sep", "delimiter")


class DatasetLayout(TypedDict):
    splits: dict[str, list[str]]
    """Each one's files, in the order in which `datasets` reads them."""
    other_format: list[str]
    declared: bool
    """Whether a card names the splits' files."""
    subset: str | None
    unused_options: list[str]


def resolve(names: list[str], cards: dict[str, str], subset: str | None) -> DatasetLayout:
    """Raises ValueError, with a sentence that has the source as its subject."""
    subset, options = _subset(names, cards, subset)
    declared = options.get("data_files") is not None
    folder = _inside(options.get("data_dir") or "")
    splits: dict[str, list[str]] = {}
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch).resolve()
        for name in names:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).touch()
        base = str(root / folder)
        try:
            by_split = patterns_by_split(base, options.get("data_files"))
        except FileNotFoundError:
            raise ValueError(f"has no JSON, CSV, Parquet or Arrow file in {folder}.") from None
        for split, patterns in by_split.items():
            found: list[str] = []
            for pattern in map(_inside, patterns):
                with suppress(FileNotFoundError):
                    found += matching_files(pattern, base)
                    continue
                if not glob.has_magic(pattern):
                    raise ValueError(
                        f"its card names {pattern}, which is missing or is not a JSON, CSV, "
                        "Parquet or Arrow file."
                    )
            # `datasets` would read a file once for each pattern that it matches.
            splits[str(split)] = list(dict.fromkeys(str(Path(p).relative_to(root)) for p in found))
    kept = {split: one_format(files) for split, files in splits.items()}
    return DatasetLayout(
        splits=kept,
        other_format=sorted(set().union(*splits.values()) - set().union(*kept.values())),
        declared=declared,
        subset=subset,
        unused_options=[key for key in options if key not in _HARMLESS],
    )


def one_format(names: list[str]) -> list[str]:
    def reader(files: list[str]) -> str:
        # Otherwise every word after a dot counts as an ending.
        plain = [PurePath(f).name.partition(".")[0] + listing.ending(f) for f in files]
        return reader_of(plain)

    chosen = reader(names)
    return [name for name in names if reader([name]) == chosen]


def bounds(part: str, lengths: dict[str, int]) -> tuple[str, int, int]:
    """Of `train[:50]`: the split, the first row, and the one after the last."""
    with imports.quickly():
        from datasets import ReadInstruction

    [rows] = ReadInstruction.from_spec(part).to_absolute(lengths)
    return rows.splitname, rows.from_, rows.to


def _subset(
    names: list[str], cards: dict[str, str], subset: str | None
) -> tuple[str | None, dict[str, Any]]:
    from huggingface_hub import DatasetCard

    readme, own = (cards.get(name) for name in listing.CARDS)
    try:
        card = DatasetCard(readme).data.to_dict() if readme and "---" in readme else {}
        configs, default = subsets(card | (yaml.safe_load(own or "") or {}))
    except (ValueError, TypeError, KeyError, AttributeError, yaml.YAMLError) as error:
        cause = " ".join(str(error).partition("Examples of")[0].split())
        raise ValueError(f"its card ({', '.join(cards)}) is not valid: {cause}") from None
    if not configs and not subset:
        return None, {}
    # The hub's own conversions to Parquet have a folder for each subset, and no card.
    folders = {PurePath(name).parts[0] for name in names if "/" in name}
    known = {str(key): value for key, value in configs.items()}
    known = known or {folder: {"data_dir": glob.escape(folder)} for folder in sorted(folders)}
    chosen = subset or str(default)
    if chosen not in known:
        raise ValueError(
            f"its subsets are {listing.some(known, 40)}.{did_you_mean(subset or '', known)} Choose "
            "one with {path: ..., subset: NAME}."
            if known
            else "has no subsets. Leave the subset out."
        )
    if choosing := [key for key in known[chosen] if key in _CHOOSE_ROWS]:
        raise ValueError(
            f"its card leaves out rows with {', '.join(choosing)}, which the launcher does not "
            "apply. Save those rows with load_dataset(...).save_to_disk(FOLDER), and name that."
        )
    return chosen, known[chosen]


def _inside(pattern: object) -> str:
    path = PurePath(str(pattern))
    if path.is_absolute() or ".." in path.parts or "://" in str(pattern) or "::" in str(pattern):
        raise ValueError(
            "its card names files outside the dataset. Download those, and name them instead."
        )
    return str(path) if path.parts else ""
