"""Freezing files that may still be growing, so that a run and its retries see the same rows."""

import json
import os
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, groupby, takewhile
from pathlib import Path

import xxhash

from launcher import manifest
from launcher.cluster import prefix
from launcher.config.data import DataConfig, Source
from launcher.config.schema import Config
from launcher.data import formats, listing, retrieval, rows
from launcher.errors import InputError
from launcher.privacy import Readers
from launcher.runs.folder import RunFolder
from launcher.runs.plan import PinnedData, PinnedFile

_BLOCK = 2**22


@dataclass(frozen=True)
class FilePrefix:
    """The whole rows at the start of a file."""

    file: PinnedFile
    length: int
    ending: bytes = b""
    """The line break that a whole last row lacks, so that its arrival changes nothing."""

    def blocks(self) -> Iterator[bytes]:
        with self.file.path.open("rb") as source:
            for start in range(0, self.length, _BLOCK):
                yield source.read(min(_BLOCK, self.length - start))
        yield self.ending

    def fingerprint(self) -> str:
        if self.length == self.file.size and not self.ending:
            return self.file.fingerprint
        return _digest(self)

    def was_replaced(self) -> bool:
        """Since it was hashed. Rows that were only appended leave this part as it was."""
        now = self.file.path.stat()
        if (now.st_size, now.st_mtime_ns) == (self.file.size, self.file.modified):
            return False
        return _digest(FilePrefix(self.file, self.file.size)) != self.file.fingerprint


class Replaced(InputError):
    """A file was written anew during `retrain`, which has to look at it again."""


@dataclass(frozen=True)
class Snapshot:
    data: DataConfig
    """The config's section, with the copies in place of the originals."""
    files: list[PinnedFile]
    originals: dict[str, str]

    def in_users_terms(self, text: str) -> str:
        for copy, original in self.originals.items():
            text = text.replace(copy, original)
        return text


def folder(run: RunFolder) -> Path:
    return run.path / "data"


def files_of(run: RunFolder) -> list[PinnedFile]:
    """What is still there of a run's snapshot."""
    plan = run.stored_plan()
    return [file for file in plan.data.inputs if file.path.exists()] if plan else []


def parts(data: PinnedData) -> tuple[list[FilePrefix], list[str]]:
    """What there is to train on now, and warnings of what is left for later."""
    found = [_whole_rows(file) for file in data.inputs]
    warnings = [
        f"{part.file.path}: its last row is unfinished or has no line break, and is left for later."
        for part in found
        if part.length < part.file.size
    ]
    # Today's file may have been created a moment ago. A source with no rows at all is a mistake.
    filled = [part for part in found if part.length]
    for part in found:
        if part.file.source not in {other.file.source for other in filled}:
            raise InputError(f"{part.file.path}: has no whole row yet.")
    return filled, warnings


def fingerprint(files: list[PinnedFile], contents: list[str]) -> str:
    """Of content alone: files may be touched, renamed and moved."""
    uses = [
        (file.side, file.source, file.weight, file.columns, *(file.rows or ())) for file in files
    ]
    return xxhash.xxh3_128_hexdigest(json.dumps([uses, contents], sort_keys=True).encode())


def take(
    run: RunFolder, data: DataConfig, found: list[FilePrefix], earlier: list[PinnedFile]
) -> Snapshot:
    """A file that an `earlier` snapshot holds already is linked, and takes no more room."""
    known = {file.fingerprint: file.path for file in earlier}
    files: list[PinnedFile] = []
    contents, originals = {}, {}
    sources: dict[str, list[Source]] = {"train": [], "eval": [], "corpus": []}
    for number, group in groupby(found, lambda part: part.file.source):
        place, own = folder(run) / f"source-{number}", list(group)
        root = os.path.commonpath([part.file.path.parent for part in own])
        if retrieval.stands_alone(Path(root, "rows.jsonl")):
            place /= "no_in_batch_neg"  # the folder's name says how its rows are trained
        names = [str(part.file.path.relative_to(root)) for part in own]
        for name, part in dict(zip(names, own, strict=True)).items():
            contents[place / name] = _copy(part, place / name, known.get(part.fingerprint()))
            if part.was_replaced():
                raise Replaced(f"{part.file.path}: keeps being rewritten while it is copied.")
            originals[str(place / name)] = str(part.file.path)
        copies = [
            part.file.model_copy(
                update={"path": place / name, "fingerprint": contents[place / name]}
            )
            for name, part in zip(names, own, strict=True)
        ]
        files += copies
        # A glob, since in a folder the files' names would choose a split once more.
        is_glob = len(own) > 1 and names == listing.data_files(set(names))
        if is_glob and not any(copy.rows for copy in copies):
            copies = [copies[0].model_copy(update={"path": place / "**" / "*"})]
        sources[copies[0].side] += map(_as_source, copies)
    copied = {
        "train": sources["train"],
        "eval": sources["eval"] or None,
        "corpus": sources["corpus"] or None,
        # Every run has other data, so a shared cache would only grow.
        "cache": data.cache or folder(run) / "tokens",
    }
    return Snapshot(data.model_copy(update=copied), files, originals)


@prefix.through
def row_hashes(config: Config, files: list[PinnedFile]) -> list[int]:
    """Those by which rows are split."""
    own = (file for file in files if file.side != "corpus")
    return [prompt for file in own for _, prompt, _ in rows.hashed(config, file)]


@prefix.through
def distinct_rows(config: Config, files: list[PinnedFile]) -> set[int]:
    return {content for file in files for content in rows.contents(config, file)}


def share_for(count: int, hashes: list[int]) -> float | None:
    """The share that holds out just the rows which `eval_size: count` does, if any are left."""
    ordered = sorted(hashes)
    above = [value for value in ordered[count:] if value > ordered[count - 1]]
    return (ordered[count - 1] + above[0]) / 2**65 if above else None


def _digest(part: FilePrefix) -> str:
    digest = xxhash.xxh3_128()
    for block in part.blocks():
        digest.update(block)
    return digest.hexdigest()


def _as_source(file: PinnedFile) -> Source:
    split = f"train[{file.rows[0]}:{file.rows[1]}]" if file.rows else "train"
    return Source(path=str(file.path), split=split, weight=file.weight, columns=file.columns)


def _copy(part: FilePrefix, copy: Path, twin: Path | None) -> str:
    copy.parent.mkdir(parents=True, exist_ok=True)
    readers = Readers.of([part.file.path], copy)
    try:
        if twin and manifest.digest(twin) == part.fingerprint():
            readers.restrict(twin)
            copy.hardlink_to(twin)
            return part.fingerprint()
    except OSError:  # not every file system has hard links
        pass
    digest = xxhash.xxh3_128()
    readers.create(copy)
    with copy.open("wb") as target:
        for block in part.blocks():
            digest.update(block)
            target.write(block)
        target.flush()
        os.fsync(target.fileno())
    return digest.hexdigest()


def _whole_rows(file: PinnedFile) -> FilePrefix:
    """Only JSON Lines and tables grow at their end. Other files are whole, or fail the checks."""
    if formats.is_compressed(file.path) or formats.suffix(file.path) == ".arrow":
        return FilePrefix(file, file.size)
    with file.path.open("rb") as source:
        head = source.read(4096).decode("utf-8-sig", "replace")
        start = source.seek(max(0, file.size - 4 * formats.MAX_ROW))
        tail = source.read(file.size - start)
    cut = max(tail.rfind(b"\n"), tail.rfind(b"\r")) + 1
    if formats.is_table(file.path):
        # Half a cell looks like a whole one, so a row counts only with its line break.
        return _outside_quotes(FilePrefix(file, start + cut))
    if cut == len(tail) or formats.spans_lines(head):
        return FilePrefix(file, file.size)
    try:
        json.loads(tail[cut:].decode("utf-8-sig").strip() or "{}")
    except (ValueError, RecursionError):
        return FilePrefix(file, start + cut)
    return FilePrefix(file, file.size, b"\n")


def _outside_quotes(part: FilePrefix) -> FilePrefix:
    """The last line break may lie inside a quoted cell. The reader knows where that row began."""
    if sum(block.count(b'"') for block in part.blocks()) % 2 == 0:
        return part
    with part.file.path.open(encoding="latin-1", newline="") as lines:
        ends = [0, *takewhile(lambda end: end <= part.length, accumulate(map(len, lines)))]
    every = rows.records(part.file.model_copy(update={"rows": None}))
    begun = takewhile(lambda record: record.line < len(ends), every)
    for last in deque(begun, maxlen=1):
        start = ends[last.line - 1]
        if isinstance(last.value, formats.Unreadable):
            # A stray quote further up must reach the checks, and not hide all rows after it.
            unfinished = part.length - start < 2**16
        else:
            unfinished = last.line + "".join(last.value.values()).count("\n") >= len(ends)
        if unfinished:
            return FilePrefix(part.file, start)
    return part
