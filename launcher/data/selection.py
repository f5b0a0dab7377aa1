"""What one source gives: a file, a glob, a folder or a hub dataset."""

import glob
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

from launcher.config.data import Source
from launcher.data import client_files, formats, slices, splits
from launcher.data.listing import Listing, data_files, is_data, is_description, some
from launcher.data.memo import Memo
from launcher.data.splits import SplitChoice
from launcher.errors import InputError, did_you_mean
from launcher.runs.plan import PinnedFile


@dataclass(frozen=True)
class Selection:
    files: list[PinnedFile]
    left_out: list[str] = field(default_factory=list)
    """The data files among those that are not used."""
    notes: list[str] = field(default_factory=list)
    strays: list[str] = field(default_factory=list)
    """Those of them that are in no split."""
    commit: str | None = None
    warnings: list[str] = field(default_factory=list)


def is_hub_name(name: str) -> bool:
    is_path = Path(name).exists() or formats.suffix(Path(name)) in formats.SUFFIXES
    return not is_path and bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name))


@dataclass(frozen=True)
class Selector:
    source: Source
    used_for: str
    pin: Callable[[Path], PinnedFile]
    memo: Memo = field(default_factory=Memo)
    federated: bool = False
    clients: Collection[Path] = ()
    """The files that are known to be clients, and so are not held out."""
    ours: Collection[Path] = ()
    """The folders that the launcher writes."""
    max_rows: int | None = None

    @property
    def where(self) -> str:
        return f"data.{self.used_for}: {self.source.path}"

    def select(self, commit: str | None = None) -> Selection:
        """`commit` is the one that a hub dataset had when the run began."""
        try:
            return self._from_hub(commit) if is_hub_name(self.source.path) else self._from_disk()
        except ValueError as error:
            raise InputError(f"{self.where}: {error}") from None
        except OSError as error:
            cause = f"{error.filename}: {error.strerror}." if error.errno else error
            raise InputError(f"data.{self.used_for}: {cause}") from None

    def _from_hub(self, kept: str | None) -> Selection:
        from launcher.artifacts.repository import Repository
        from launcher.data import hub

        source = Repository(self.source.path, "dataset", self.source.revision or "main", kept)
        selection, commit = hub.read(source, self._from_listing)
        note = f"{self.where}@{source.revision} is pinned to commit {commit}."
        return replace(selection, notes=[note, *selection.notes], commit=commit)

    def _from_disk(self) -> Selection:
        path = Path(self.source.path).absolute()
        if self.source.revision:
            raise ValueError("is not a hub dataset, so it has no revision.")
        if path.is_dir():
            _refuse_stale_files(path)
            return self._from_listing(Listing.of_folder(path, self.ours))
        if self.source.subset:
            raise ValueError("is not a folder or hub dataset, so it has no subset.")
        root, names = _files(path, self.source.path)
        found = Listing(names, {}, lambda chosen: [root / name for name in chosen])
        choice = SplitChoice.of_files(names, self.source.split)
        if self.used_for == "train" and not self.source.split:
            clients = client_files.of_clients(self.source.path, names) if self.federated else names
            splits.require_no_test_file(clients)
        choice.warnings += splits.glob_warnings(names, self.used_for, federated=self.federated)
        selection = self._take(found, choice)
        is_whole = path.is_file() and not (self.source.split or selection.files[0].rows)
        return replace(selection, notes=[]) if is_whole else selection

    def _from_listing(self, found: Listing) -> Selection:
        source = self.source
        is_free = not (source.split or source.subset or found.cards or splits.is_saved(found))
        if self.federated and is_free and self.used_for == "train":
            return self._take(found, splits.clients(found))
        if self.federated and is_free:
            rest = [name for name in found.names if Path(source.path, name) not in self.clients]
            found = replace(found, names=rest) if data_files(rest) else found
        return self._take(found, splits.choose(found, source, self.used_for, self.memo))

    def _take(self, found: Listing, choice: SplitChoice) -> Selection:
        are_clients = self.federated and self.used_for == "train"
        for split, names in choice.splits.items():
            if are_clients or client_files.are_also_pooled(names):
                choice.splits[split] = client_files.of_clients(self.source.path, names)
        taken = slices.take(choice, found.fetch, self.pin, self.memo, self.max_rows, are_clients)
        used = [
            name + (f" (rows {file.rows[0] + 1:,} to {file.rows[1]:,})" if file.rows else "")
            for name, file in taken
        ]
        unused = set(found.names) - {name for name, _ in taken}
        others = [name for name in found.names if name in unused and not is_description(name)]
        others.sort(key=lambda name: not is_data(name))
        limited = self.max_rows and "[" not in choice.instruction
        chosen = [name for names in choice.splits.values() for name in names] if limited else []
        reasons = dict.fromkeys(chosen, " (beyond data.max_rows)")
        reasons |= dict.fromkeys(choice.strays, " (named for no split)")
        reasons |= dict.fromkeys(choice.other_format, " (only one format is read)")
        subset = f"subset {choice.subset}, " if choice.subset else ""
        split = f"{subset}split {choice.instruction}"
        what = "" if split == "split train" and not others else f" ({split})"
        note = f"{self.where}{what}: reads {some(used)}."
        if others:
            note += f" It leaves out {some(name + reasons.get(name, '') for name in others)}."
        warnings = [f"{self.where}: {warning}" for warning in choice.warnings]
        left_out = [f"{self.source.path}/{name}" for name in others if is_data(name)]
        strays = [f"{self.source.path}/{name}" for name in choice.strays if name in unused]
        return Selection([file for _, file in taken], left_out, [note], strays, warnings=warnings)


def _files(path: Path, written: str) -> tuple[Path, list[str]]:
    """Of a single file or a glob: a folder, and the names in it."""
    if path.is_file():
        if formats.suffix(path) not in formats.SUFFIXES:
            raise ValueError(
                "the format is told by the file's ending, which must be one of "
                f"{', '.join(formats.SUFFIXES)}; text formats may add .gz."
            )
        return path.parent, [path.name]
    if sliced := re.search(r"\[[-\d%]*:[-\d%]*\]$", written):
        raise ValueError(f'a slice goes into the split: {{path: ..., split: "train{sliced[0]}"}}.')
    if not re.search(r"[*?\[]", written):
        hint = did_you_mean(path.name, (other.name for other in path.parent.glob("*")))
        raise ValueError(f"no such file or folder.{hint}")
    # The config's own folder may have brackets in its name.
    root = next(parent for parent in path.parents if parent.is_dir())
    matches = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    # Spark names a folder as other programs name a file.
    if not (names := [name for name in data_files(matches) if not (root / name).is_dir()]):
        raise ValueError("matches no JSON, CSV, Parquet or Arrow file.")
    return root, names


def _refuse_stale_files(folder: Path) -> None:
    if any(b'{"remove":' in log.read_bytes() for log in folder.glob("_delta_log/*.json")):
        raise ValueError(
            "is a Delta table whose files may still hold replaced or deleted rows. Export its "
            "rows as Parquet, and name that."
        )
