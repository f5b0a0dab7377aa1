"""Pins the config's sources to files on disk."""

import glob
import os
import re
from pathlib import Path
from typing import Literal

from launcher import manifest
from launcher.config.data import Source
from launcher.config.schema import Config
from launcher.data import client_files, formats, hub, splits
from launcher.errors import InputError, did_you_mean
from launcher.runs.plan import PinnedData, PinnedFile

LARGE = 16 * 2**20
"""Up to this many bytes of text are tokenized on the spot, in some seconds."""

_SIDES: tuple[Literal["train", "eval"], ...] = ("train", "eval")


def locate(config: Config, earlier: PinnedData | None = None) -> PinnedData:
    """Enough to check the rows before the model is fetched. `cache` is still the parent folder.

    A run that is continued keeps the hub commits of its `earlier` plan.
    """
    root = config.data.cache or _default_cache()
    sources = [(side, source) for side in _SIDES for source in config.data.sources(side)]
    files: list[PinnedFile] = []
    notes: list[str] = []
    for source in client_files.default_eval(config.data) if config.federated else []:
        sources.append(("eval", source))
        notes.append(f"The global evaluation is on {source.path}.")
    problems: list[str] = []
    commits = dict(earlier.commits) if earlier else {}
    for number, (side, source) in enumerate(sources):
        columns = config.data.columns if source.columns is None else source.columns
        try:
            if _is_hub_name(source.path):
                asked = f"{source.path}@{source.revision or 'main'}"
                paths, commits[asked] = hub.fetch(source, side, root, commits.get(asked))
                note: str | None = (
                    f"data.{side}: {asked} is pinned to commit {commits[asked]}. Files read "
                    f"({len(paths):,}): {', '.join(path.name for path in paths[:5])}"
                )
            else:
                paths, note = _local_files(source, side)
            if config.federated and side == "train":
                paths, left_out = client_files.of_clients(source.path, paths)
                note = left_out or (None if client_files.default_eval(config.data) else note)
            notes += [note] if note else []
            for path in paths:
                status = path.stat()
                pinned = PinnedFile(
                    path=path,
                    side=side,
                    source=number,
                    weight=source.weight,
                    columns=columns,
                    fingerprint=manifest.digest(path),
                    size=status.st_size,
                    modified=status.st_mtime_ns,
                    task=config.task.type,
                )
                files.append(pinned)
        except InputError as error:
            problems += error.problems
        except OSError as error:
            problems.append(f"data.{side}: {error.filename}: {error.strerror}.")
    try:
        template = _template(config.data.template)
    except InputError as error:
        problems += error.problems
    if problems:
        raise InputError(*problems)
    return PinnedData(
        fingerprints={f"{file.side}:{file.path}": file.fingerprint for file in files},
        cache=root,
        files=files,
        template=template,
        commits=commits,
        notes=notes,
    )


def files_of(name: str) -> list[Path]:
    """The training files of one source, for a command that has no config."""
    source = Source(path=name)
    try:
        if _is_hub_name(name):
            return hub.fetch(source, "train", _default_cache(), None)[0]
        return _local_files(source, "train")[0]
    except InputError as error:
        raise InputError(*(one.removeprefix("data.train: ") for one in error.problems)) from None


def verify(data: PinnedData) -> None:
    """Refuse files whose content is no longer what was checked."""
    problems = []
    for file in data.files:
        try:
            status = file.path.stat()
            untouched = (status.st_size, status.st_mtime_ns) == (file.size, file.modified)
            if not untouched and manifest.digest(file.path) != file.fingerprint:
                problems.append(
                    f"{file.path}: has changed since the run was submitted. Put the file back "
                    "as it was, or submit the new data with another output."
                )
        except OSError as error:
            problems.append(f"{file.path}: {error.strerror}. It was there at submission.")
    if problems:
        raise InputError(*problems)


def text_size(files: list[PinnedFile]) -> int:
    """About how many bytes the files unpack to."""
    return sum(file.size * (4 if formats.is_compressed(file.path) else 1) for file in files)


def is_large(data: PinnedData) -> bool:
    """Whether to tokenize in a job of its own, and to check only a sample before the queue."""
    return text_size(data.files) > LARGE


def _default_cache() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    home = Path(os.environ.get("HF_HOME") or caches / "huggingface")
    return home.expanduser().absolute() / "launcher"


def _template(name: str | None) -> str | None:
    if name in (None, "alpaca"):
        return None
    try:
        text = Path(name).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"data.template: {name}: {getattr(error, 'strerror', 'is not UTF-8 text')}. "
            'Give a Jinja chat template file, or "alpaca".'
        ) from None
    if not text.strip():
        raise InputError(f"data.template: {name} is empty.")
    return text


def needs_hub(config: Config) -> bool:
    return any(_is_hub_name(one.path) for side in _SIDES for one in config.data.sources(side))


def _is_hub_name(name: str) -> bool:
    is_path = Path(name).exists() or formats.suffix(Path(name)) in formats.SUFFIXES
    return not is_path and bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name))


def _local_files(source: Source, side: str) -> tuple[list[Path], str | None]:
    path, where = Path(source.path), f"data.{side}: {source.path}"
    for option in ("revision", "subset"):
        if getattr(source, option):
            raise InputError(f"{where}: is not a hub data set, so it has no {option}.")
    if path.is_dir():
        return _folder(path.absolute(), source.split, side)
    if source.split:
        raise InputError(f"{where}: is not a folder or hub data set, so it has no split.")
    if path.is_file():
        if formats.suffix(path) not in formats.SUFFIXES:
            raise InputError(
                f"{where}: the format is told by the file's ending, which must be one of "
                f"{', '.join(formats.SUFFIXES)}; text formats may add .gz."
            )
        return [path.absolute()], None
    if not re.search(r"[*?\[]", source.path):
        hint = did_you_mean(path.name, (other.name for other in path.parent.glob("*")))
        raise InputError(f"{where}: no such file or folder.{hint}")
    # The config's own folder may have brackets in its name.
    root = next(parent for parent in path.absolute().parents if parent.is_dir())
    pattern = str(path.absolute().relative_to(root))
    names = splits.data_files(glob.glob(pattern, root_dir=root, recursive=True))  # noqa: PTH207
    if not names:
        raise InputError(f"{where}: matches no JSON, CSV, Parquet or Arrow file.")
    held_out = [name for name in names if splits.split_of(name) in ("validation", "test")]
    note = f"{where}: files named for another split are trained on too: {', '.join(held_out[:5])}"
    is_mixed = side == "train" and 0 < len(held_out) < len(names)
    return [root / name for name in names], note if is_mixed else None


def _folder(folder: Path, split: str | None, side: str) -> tuple[list[Path], str | None]:
    where = f"data.{side}: {folder}"
    if (folder / "dataset_dict.json").is_file():
        saved = sorted(path.parent.name for path in folder.glob("*/state.json"))
        return _folder(folder / splits.choose(where, saved, split, side), None, side)
    if (folder / "state.json").is_file() and (shards := sorted(folder.glob("data-*.arrow"))):
        if split:
            raise InputError(f"{where}: was saved as a single split. Leave the split out.")
        # Beside them may lie cache-*.arrow files from `Dataset.map`, which are not the data.
        return shards, None
    names = splits.data_files(
        [str(p.relative_to(folder)) for p in folder.rglob("*") if p.is_file()]
    )
    if not names:
        raise InputError(f"{where}: holds no JSON, CSV, Parquet or Arrow file.")
    chosen = splits.by_name(where, names, split, side)
    others = sorted(set(names) - set(chosen))
    note = f"{where}: files named for another split are left out: {', '.join(others[:5])}"
    return [folder / name for name in chosen], note if others else None
