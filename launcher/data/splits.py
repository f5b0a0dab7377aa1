"""Which files of a folder or hub dataset a source means, and what the plan should say of that."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import PurePath

from launcher.config.data import Source
from launcher.data import held_out, layout
from launcher.data.listing import Listing, is_data, is_readable, natural, some
from launcher.data.memo import Memo
from launcher.errors import did_you_mean

_USUAL = {
    "train": ("train", "training"),
    "eval": ("validation", "valid", "val", "dev", "eval", "test", "testing"),
    "corpus": ("corpus", "train"),
}
_GLOB = "Name the files that you mean, with a glob or a list."


@dataclass
class SplitChoice:
    instruction: str
    """As `datasets` takes it: `train`, or `train[:50]+test`."""
    splits: dict[str, list[str]]
    """The files of the splits that it names."""
    subset: str | None = None
    other_format: list[str] = field(default_factory=list)
    strays: list[str] = field(default_factory=list)
    """Data files that are in no split, though no card says that they should not be."""
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def of_files(cls, names: list[str], instruction: str | None = None) -> "SplitChoice":
        """Files that have no splits are `train`, as in `datasets`."""
        instruction = _completed(instruction or "", "train")
        if set(named_in(instruction)) != {"train"}:
            raise ValueError(
                "is not a folder or hub dataset with splits, so it has no split "
                f'"{instruction}". It can be sliced, as in train[:100].'
            )
        return cls(instruction, {"train": names})


def named_in(instruction: str) -> list[str]:
    return [re.split(r"[\[(]", part)[0].strip() for part in instruction.split("+")]


def choose(found: Listing, source: Source, used_for: str, memo: Memo) -> SplitChoice:
    """Raises ValueError, with a sentence that has the source as its subject."""
    names = [name for name in found.names if is_data(name)]
    if not names:
        others = f", only {some(found.names, 5)}" if found.names else ""
        raise ValueError(f"holds no JSON, CSV, Parquet or Arrow file{others}.")
    resolved = (not found.cards and not source.subset and _saved(found.names)) or memo.get(
        ["layout", names, found.cards, source.subset],
        lambda: layout.resolve(names, found.cards, source.subset),
    )
    splits, guessed = resolved["splits"], not resolved["declared"]
    # A folder that is named for evaluation alone needs no such word in its files' names.
    usual = _USUAL[used_for] + ("train",) * (guessed or _is_one_saved(found))
    instruction = _completed(source.split or "", next((s for s in usual if s in splits), used_for))
    instruction = "+".join(splits) if instruction == "all" else instruction
    choice = SplitChoice(instruction, {}, resolved["subset"], resolved["other_format"])
    if guessed and not choice.subset:
        choice.strays = sorted(set(names).difference(*splits.values()), key=natural)
    for split in named_in(instruction):
        files = splits.get(split) or (_by_own_name(splits, names, split) if guessed else [])
        if not files:
            raise ValueError(_no_split(split, splits, choice.strays))
        if packed := [name for name in files if not is_readable(name)]:
            raise ValueError(f"only .gz is unpacked while reading. Unpack {some(packed, 3)}.")
        if guessed:
            choice.warnings += _mixing(split, files, splits, used_for)
        _require_every_shard(files)
        # A slice must be the one that `datasets` would take, so it keeps that order.
        choice.splits[split] = (
            sorted(files, key=natural) if guessed and "[" not in instruction else files
        )
    if guessed and not source.subset:
        choice.warnings += _subsets_together(choice, splits, source.revision)
    if options := resolved["unused_options"]:
        choice.warnings.append(f"These options of its card are not applied: {', '.join(options)}.")
    return choice


def clients(found: Listing) -> SplitChoice:
    """Each file is a client, whatever its name or format, unless it is evidently held out."""
    names = [name for name in found.names if is_data(name)]
    if unread := [
        one for one in found.names if one.endswith("/") or (not is_readable(one) and is_data(one))
    ]:
        raise ValueError(
            f"would leave out {some(unread)}, which may be clients: packed in a way that is not "
            f"read, or behind a link. {_GLOB}"
        )
    others = set(held_out.evident(names))
    choice = SplitChoice.of_files([name for name in names if name not in others])
    if not choice.splits["train"]:
        raise ValueError(f"holds no JSON, CSV, Parquet or Arrow file of a client. {_GLOB}")
    return choice


def is_saved(found: Listing) -> bool:
    return bool(_saved(found.names))


def _is_one_saved(found: Listing) -> bool:
    return is_saved(found) and "dataset_dict.json" not in found.names


def require_no_test_file(names: list[str]) -> None:
    """For a glob of training files that names no split."""
    if 0 < len(evident := held_out.evident(names)) < len(names):
        raise ValueError(
            f"matches {some(evident, 3)} too, which looks held out. Narrow the glob, or to train "
            "on all that it matches, give {path: ..., split: train}."
        )


def glob_warnings(names: list[str], used_for: str, *, federated: bool = False) -> list[str]:
    hinted = held_out.evident(names) if federated else held_out.hinted(names)
    if used_for == "train" and 0 < len(hinted) < len(names):
        return [f"These look held out by their names, and are trained on too: {some(hinted)}."]
    return []


def _saved(names: list[str]) -> layout.DatasetLayout | None:
    """What `save_to_disk` wrote. Beside it may lie cache-*.arrow from `Dataset.map`."""
    inner = r"(?P<split>[^/]+)/" if "dataset_dict.json" in names else "(?P<split>)"
    splits: dict[str, list[str]] = {}
    for match in filter(None, (re.fullmatch(inner + r"data-[^/]*\.arrow", one) for one in names)):
        if str(PurePath(match[0]).with_name("state.json")) in names:
            splits.setdefault(match["split"] or "train", []).append(match[0])
    saved = layout.DatasetLayout(
        splits=splits, other_format=[], declared=True, subset=None, unused_options=[]
    )
    return saved if splits else None


def _completed(instruction: str, split: str) -> str:
    """A slice without a name is of the usual split."""
    instruction = "".join(instruction.split())
    return split + instruction if instruction[:1] in ("", "[") else instruction


def _by_own_name(splits: Collection[str], names: list[str], split: str) -> list[str]:
    """Such as `extra` for extra.jsonl, which `datasets` has no name for."""
    if not split or split in splits or split == "train":
        return []
    word = re.compile(rf"(?<![a-z]){re.escape(split)}(?![a-z])", re.I)
    named = [name for name in names if word.search(PurePath(name).name.partition(".")[0])]
    named = named or [name for name in names if word.search(str(PurePath(name).parent))]
    return layout.one_format(named) if named else []


def _no_split(split: str, splits: dict[str, list[str]], strays: list[str]) -> str:
    if split in splits:
        return f'its card names no JSON, CSV, Parquet or Arrow file for the split "{split}".'
    each = ", ".join(f"{name} ({some(files, 2)})" for name, files in splits.items() if files)
    if strays and split == "train":
        return (
            f'has no split "train", only {each}. Beside those, a file counts only if it or its '
            f'folder has "train" in its name, which leaves out {some(strays, 3)}. {_GLOB}'
        )
    return (
        f'has no split "{split}", only {each}.{did_you_mean(split, splits)} '
        "Choose one with {path: ..., split: NAME}."
    )


def _mixing(split: str, files: list[str], splits: dict[str, list[str]], used_for: str) -> list[str]:
    """Names can put a file into two splits, or a test file into `train`."""
    if split != "train":
        trained = set(splits.get("train", ())) if split in splits else set()
        if shared := [name for name in files if name in trained]:
            raise ValueError(
                f"by their names, {some(shared, 3)} are both train and {split}. {_GLOB}"
            )
        return []
    if used_for == "train" and 0 < len(evident := held_out.evident(files)) < len(files):
        raise ValueError(
            f"its train split has {some(evident, 3)} in it, which looks held out. {_GLOB}"
        )
    return glob_warnings(files, used_for)


def _require_every_shard(files: list[str]) -> None:
    matches = filter(None, (re.fullmatch(r"(.*)-\d{5}-of-(\d{5}).*", name) for name in files))
    for (prefix, total), count in Counter(match.groups() for match in matches).items():
        if count < int(total):
            raise ValueError(
                f"has only {count:,} of the {int(total):,} shards of {prefix}. Fetch the others. "
                "To use these alone, name them with a glob."
            )


def _subsets_together(
    choice: SplitChoice, splits: dict[str, list[str]], revision: str | None
) -> list[str]:
    """Folders side by side that have the same splits inside, as GSM8K's `main` and `socratic`."""
    files = [name for own in choice.splits.values() for name in own if "/" in name]
    inside = [name.partition("/") for name in files]
    folders = sorted({top for top, _, rest in inside if any(split in rest for split in splits)})
    if len(folders) < 2:
        return []
    advice = "Choose one with {path: ..., subset: NAME}."
    if (revision or "").startswith("refs/convert/"):
        raise ValueError(f"its subsets are {some(folders, 40)}. {advice}")
    return [f"The folders {some(folders)} are read together. If they are subsets: {advice}"]
