"""Pins the config's sources to files on disk."""

import hashlib
import os
from functools import partial
from pathlib import Path
from typing import Literal

import xxhash

from launcher import manifest
from launcher.config.data import TEMPLATES, Source
from launcher.config.locations import default_cache
from launcher.config.schema import Config
from launcher.config.task_types import DEFAULT
from launcher.data import beir, formats
from launcher.data.listing import data_files, some
from launcher.data.memo import Memo
from launcher.data.named_templates import shipped
from launcher.data.selection import Selection, Selector, is_hub_name
from launcher.errors import InputError, did_you_mean
from launcher.migrations import sources as released
from launcher.runs.folder import RunFolder
from launcher.runs.plan import PinnedData, PinnedFile

LARGE = 16 * 2**20
"""Up to this many bytes of text are tokenized on the spot, in some seconds."""

Split = Literal["train", "eval", "corpus"]
_SPLITS: tuple[Split, ...] = ("train", "eval")


def locate(config: Config, earlier: PinnedData | None = None, *, often: bool = False) -> PinnedData:
    """Enough to check the rows before the model is fetched. `cache` is still the parent folder.

    A run that is resumed keeps the hub commits of its `earlier` plan. A caller that asks `often`
    has the slow answers kept in the cache.
    """
    root = config.data.cache or default_cache()
    caller = xxhash.xxh3_128_hexdigest(os.fsencode(config.output))
    memo = Memo(root / ".sources" / f"{caller}.json" if often else None)
    data = PinnedData(
        fingerprints={}, cache=root, commits=earlier.commits if earlier else {}, rules=2
    )
    sources = [(split, source) for split in _SPLITS for source in config.data.sources(split)]
    began_without = earlier and all(file.side == "train" for file in earlier.files)
    for source in [] if began_without and not config.federated else config.implied_eval:
        sources.append(("eval", source))
        held_out = f"the {source.split} judgments of " * bool(source.split) + source.path
        data.notes.append(f"The {'global ' * bool(config.federated)}evaluation is on {held_out}.")
    sources += [("corpus", source) for source in config.corpus]
    problems: list[str] = []
    for number, (split, source) in enumerate(sources):
        is_corpus = split == "corpus"
        try:
            source = beir.resolved(source, split, root) if config.task.takes_corpus else source
        except InputError as error:
            problems += error.problems
            continue
        columns = source.columns or {}
        if source.columns is None and not is_corpus:
            columns = config.data.columns
        pin = partial(
            _pin,
            split,
            number,
            source.weight,
            columns,
            config.task.name,
            bool(config.data.transform) and not is_corpus,
        )
        asked = f"{source.path}@{source.revision or 'main'}"
        clients = {file.path for file in data.files if file.side == "train"}
        ours = (config.output, root)
        try:
            if paths := _begun_on(config, earlier, number, source):
                names = some(path.name for path in paths)
                note = (
                    f"data.{split}: {source.path}: reads the files that the run began on: {names}."
                )
                data.rules, found = 1, Selection(list(map(pin, paths)), notes=[note])
            else:
                federated, most = bool(config.federated), config.data.max_rows
                federated, most = (False, None) if is_corpus else (federated, most)
                selector = Selector(source, split, pin, memo, federated, clients, ours, most)
                found = selector.select(data.commits.get(asked))
        except InputError as error:
            problems += error.problems
            continue
        (data.corpus if is_corpus else data.files).extend(found.files)
        data.notes += found.notes
        data.left_out += found.left_out
        data.strays += found.strays
        data.warnings += found.warnings
        data.commits |= {asked: found.commit} if found.commit else {}
    memo.save()
    try:
        data.template = _template(config.data.template)
    except InputError as error:
        problems += error.problems
    if problems:
        raise InputError(*problems)
    used = {str(file.path) for file in data.inputs}
    data.left_out = [name for name in dict.fromkeys(data.left_out) if name not in used]
    data.strays = [name for name in dict.fromkeys(data.strays) if name not in used]
    data.fingerprints = {f"{file.side}:{file.path}": file.fingerprint for file in data.files}
    return data


def _begun_on(
    config: Config, earlier: PinnedData | None, number: int, source: Source
) -> list[Path]:
    """The files that an earlier release chose, if the source is as it was."""
    run = RunFolder(config.output)
    if not (
        earlier and earlier.rules == 1 and released.is_unchanged(run.config().data, number, source)
    ):
        return []
    paths = [file.path for file in earlier.files if file.source == number]
    added = data_files(released.newer_files(source, run.record_file("plan"), paths))
    return paths if all(path.is_file() for path in paths) and not added else []


def select(source: Source) -> Selection:
    """The training files of one source, for a command that has no config."""
    try:
        return Selector(
            source, "train", partial(_pin, "train", 0, 1.0, {}, DEFAULT, False)
        ).select()
    except InputError as error:
        raise InputError(*(one.removeprefix("data.train: ") for one in error.problems)) from None


def files_of(name: str) -> list[Path]:
    return [file.path for file in select(Source(path=name)).files]


def _pin(
    split: Split,
    source: int,
    weight: float,
    columns: dict[str, str],
    task: str,
    transformed: bool,
    path: Path,
) -> PinnedFile:
    try:
        with path.open("rb") as file:
            modified = os.fstat(file.fileno()).st_mtime_ns
            fingerprint = hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
            size = file.tell()  # What was hashed, of a file that may be growing.
    except OSError as error:
        raise InputError(f"data.{split}: {path}: {error.strerror}.") from None
    return PinnedFile(
        path=path,
        side=split,
        source=source,
        weight=weight,
        columns=columns,
        fingerprint=fingerprint,
        size=size,
        modified=modified,
        task=task,
        transformed=transformed,
    )


def verify(data: PinnedData) -> None:
    """Refuse files whose content is no longer what was checked."""
    problems = []
    for file in data.inputs:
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
    return sum(file.used * (4 if formats.is_compressed(file.path) else 1) for file in files)


def is_large(data: PinnedData) -> bool:
    """Whether to tokenize in a job of its own, and to check only a sample before the queue."""
    return text_size(data.inputs) > LARGE


def _template(name: str | None) -> str | None:
    if name is None or name == "alpaca":
        return None
    if name in TEMPLATES:
        return shipped(f"named/{name}")
    try:
        text = Path(name).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"data.template: {name}: {getattr(error, 'strerror', 'is not UTF-8 text')}. "
            f"Give a Jinja chat template file, or one of {', '.join(TEMPLATES)}. To use the "
            f"model's own template, leave the key out.{did_you_mean(name, TEMPLATES)}"
        ) from None
    if not text.strip():
        raise InputError(f"data.template: {name} is empty.")
    return text


def needs_hub(config: Config) -> bool:
    return any(is_hub_name(one.path) for one in config.data.all_sources)


def takes_time(config: Config) -> bool:
    """Whether `locate` may download files, or import `datasets`."""
    sources = config.data.all_sources
    return needs_hub(config) or any(one.split or Path(one.path).is_dir() for one in sources)
