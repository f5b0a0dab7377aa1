"""Tokenized data on disk, as the ranks read it: memory-mapped, and never changed once written.

ids.bin, trained.bin    the tokens of all examples, end to end
rows.npy                where each example lies in those, and where it came from
parts.npy               the sequences within the rows, for tasks whose rows have several
train.npy, eval.npy     the rows of each split, repeated or thinned by their source's weight
corpus.bin, corpus.npy  the tokens and the passages of a corpus, if held-out queries search one
queries.jsonl           the start of each row's query, if rows have one
cells.jsonl             what else a task keeps of each row, such as its label
cache.json              the format, the source files and what the tokenizer added
summary.json            the counts that the plan shows
tokenizer/              the tokenizer, with the new tokens and the template that was used
.manifest               all of these with their hashes
"""

import copy
import json
from collections.abc import Collection, Iterator, Sequence
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from launcher import manifest
from launcher.errors import RunError
from launcher.migrations import tokens as released

FORMAT = 2
"""Part of the cache's key. Raise it with any change to the files or to how rows become tokens."""

ID = np.dtype("<i4")
ROW = np.dtype(
    [
        *(("length", "<i4"), ("labels", "<i4"), ("file", "<i4"), ("line", "<i8")),
        *(("hash", "<u8"), ("prompt", "<u8")),
    ]
)
"""Rows with the same `prompt` are never split. `data.split_by` says what that hash is taken of."""
PART = np.dtype(
    [
        *(("length", "<i4"), ("role", "i1"), ("score", "<f4"), ("text", "<u8"), ("query", "<u8")),
        *(("rank", "<i2"), ("is_labelled", "?")),
    ]
)
PASSAGE = np.dtype([("length", "<i4"), ("text", "<u8"), ("body", "<u8"), ("is_first", "?")])
"""With the hashes of its text with and without the title, and whether it is no copy."""
MISSED = -1
CELLS = "cells.jsonl"


class Role(IntEnum):
    WHOLE = 0
    CHOSEN = 1
    REJECTED = 2
    QUERY = 3
    LONE_QUERY = 4
    """Other rows' passages are not its negatives."""
    POSITIVE = 5
    NEGATIVE = 6
    SEQUENCE = 7
    """Of a user's task, which alone knows what it stands for."""
    TEXT = 8
    PROMPT = 9


class Part(NamedTuple):
    """One of a row's sequences."""

    ids: NDArray[Any]
    mask: NDArray[np.bool_]
    """The labels for a language model, and the second segment for a classifier."""
    role: int = Role.WHOLE
    score: float = 0.0
    """A teacher's, a pair's margin, or the target that a user's task gave it."""
    text: int = 0
    """In retrieval, a hash of its characters. Texts that differ may have the same tokens."""
    query: int = 0
    """Likewise of the query that it belongs to."""
    rank: int = 0
    """Among a retriever's candidates, from 1, or `MISSED`. 0 if there was no retriever."""
    is_labelled: bool = False
    """Its role is a label to predict, and not only an order among the query's passages."""


def cut(ids: NDArray[Any], mask: NDArray[np.bool_], table: NDArray[np.void]) -> list[Part]:
    """A row's tokens as the sequences that `table` starts with, or without any as one."""
    parts, start = [], 0
    for length, *about in table.tolist():
        if start < len(ids):
            own = slice(start, start := start + length)
            parts.append(Part(ids[own], mask[own], *about))
    return parts or [Part(ids, mask)]


def row_ends(table: NDArray[np.void]) -> NDArray[np.bool_]:
    """Which examples are their row's last. A conversation may give several, one after another."""
    origins = table[["file", "line", "hash"]]
    return np.append(origins[:-1] != origins[1:], True)[: len(table)]


class Examples:
    """One split of the data, in file order."""

    def __init__(self, folder: Path, split: str, files: list[str]) -> None:
        self._folder, self._files = folder, files
        self._ids = np.memmap(folder / "ids.bin", ID, mode="r")
        self._trained = np.memmap(folder / "trained.bin", np.bool_, mode="r")
        self._rows = released.with_prompts(np.load(folder / "rows.npy", mmap_mode="r"))
        self._index = np.load(folder / f"{split}.npy", mmap_mode="r")
        self._ends = np.cumsum(self._rows["length"], dtype=np.int64)[self._index]
        self.lengths: NDArray[np.int64] = np.array(self._rows["length"][self._index], np.int64)
        self.label_counts: NDArray[np.int64] = np.array(self._rows["labels"][self._index], np.int64)

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, i: int) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """The token ids, and for each whether it is predicted from those before it."""
        tokens = slice(self._ends[i] - self.lengths[i], self._ends[i])
        return np.array(self._ids[tokens], np.int64), np.array(self._trained[tokens])

    @cached_property
    def _parts(self) -> tuple[NDArray[np.void], NDArray[np.int64]]:
        parts = np.load(self._folder / "parts.npy", mmap_mode="r")
        parts = released.with_texts(parts, self._rows, self._ids)
        return parts, np.cumsum(parts["length"], dtype=np.int64)

    def parts(self, i: int) -> list[Part]:
        """The example cut into its sequences, whose tokens are read only when they are used."""
        parts, ends = self._parts
        span = self._ends[i] - self.lengths[i], self._ends[i]
        ids, mask = np.asarray(self._ids[slice(*span)]), np.asarray(self._trained[slice(*span)])
        return cut(ids, mask, parts[slice(*ends.searchsorted(span, "right"))])

    @cached_property
    def _cells(self) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
        file = self._folder / CELLS
        text = np.memmap(file, np.uint8, mode="r") if file.exists() else np.zeros(0, np.uint8)
        starts = range(0, len(text), 2**24)
        ends = (np.flatnonzero(text[at : at + 2**24] == ord("\n")) + at + 1 for at in starts)
        return text, np.concatenate([[0], *ends])

    def cells(self, i: int) -> Any:
        return json.loads(self.written_cells(i))

    def written_cells(self, i: int) -> bytes:
        """Empty if its task keeps none."""
        text, starts = self._cells
        return text[slice(*starts[self._index[i] :][:2])].tobytes() if len(text) else b""

    @property
    def has_labels(self) -> bool:
        parts = self._parts[0]
        return "is_labelled" in (parts.dtype.names or ()) and bool(parts["is_labelled"].any())

    def positives_of(self, query: int) -> set[int]:
        """The texts that these examples give as that query's positives, if there are several."""
        queries, texts = self._positives
        own = slice(*(queries.searchsorted(np.uint64(query), side) for side in ("left", "right")))
        return set(texts[own].tolist())

    @cached_property
    def _positives(self) -> tuple[NDArray[np.uint64], NDArray[np.uint64]]:
        parts, ends = self._parts
        spans = np.unique(np.stack([self._ends - self.lengths, self._ends]), axis=1)
        first, last = ends.searchsorted(spans, "right")
        counts = last - first
        places = np.arange(counts.sum()) + np.repeat(last - counts.cumsum(), counts)
        own = parts[places[parts["role"][places] == Role.POSITIVE]]
        own = own[own["query"].argsort()]
        repeats = own["query"][1:] == own["query"][:-1]
        own = own[np.append(repeats, False) | np.append(False, repeats)]
        return own["query"].copy(), own["text"].copy()

    @property
    def cached_rows(self) -> int:
        return len(self._rows)

    def numbers(self, indices: Sequence[int]) -> NDArray[np.int64]:
        """Which of the cache's rows, of either split, these examples are."""
        return np.array(self._index[list(indices)], np.int64)

    @property
    def rows(self) -> NDArray[np.void]:
        """Each example's `ROW`."""
        return np.asarray(self._rows[self._index])

    def subset(self, indices: NDArray[np.int64]) -> "Examples":
        some = copy.copy(self)
        vars(some).pop("_positives", None)
        some._index, some._ends = self._index[indices], self._ends[indices]
        some.lengths, some.label_counts = self.lengths[indices], self.label_counts[indices]
        return some

    def origin(self, i: int) -> str:
        row = self._rows[self._index[i]]
        return f"{self._files[row['file']]}:{row['line']}"


class Corpus:
    """Its files are read piece by piece. Mapped, they would come to count as memory."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def chunks(self, size: int, without: Collection[int]) -> Iterator[list[Part]]:
        """The different passages, but for those with these hashes."""
        known = np.array(list(without), np.uint64)
        table = np.load(self._folder / "corpus.npy", mmap_mode="r")
        with (
            (self._folder / "corpus.bin").open("rb") as tokens,
            (self._folder / "corpus.npy").open("rb") as passages,
        ):
            passages.seek(table.offset)
            while len(own := np.fromfile(passages, PASSAGE, size)):
                ends = own["length"].cumsum(dtype=np.int64)
                ids, mask = np.fromfile(tokens, ID, ends[-1]), np.zeros(0, np.bool_)
                new = own["is_first"] & ~np.isin(own["text"], known) & ~np.isin(own["body"], known)
                spans = zip((ends - own["length"])[new].tolist(), ends[new].tolist(), strict=True)
                if parts := [Part(ids[start:end], mask) for start, end in spans]:
                    yield parts


class Prepared:
    def __init__(self, folder: Path) -> None:
        if not self.exists(folder):
            raise RunError(
                f"{folder}: the tokenized data is missing or damaged. Submit the run again."
            )
        about = json.loads((folder / "cache.json").read_text(encoding="utf-8"))
        if about["format"] > FORMAT:
            raise RunError(f"{folder}: a newer launcher tokenized this data. Submit the run again.")
        self.folder = folder
        self.format: int = about["format"]
        self.tokenizer_folder = folder / "tokenizer"
        self.vocabulary: int = about["vocabulary"]
        self.new_token_ids: list[int] = about["new_token_ids"]
        self.stop_token_ids: list[int] = about["stop_token_ids"]
        self.train = Examples(folder, "train", about["files"])
        self.eval = Examples(folder, "eval", about["files"]) or None
        self.corpus = Corpus(folder) if (folder / "corpus.npy").exists() else None

    @property
    def longest(self) -> int:
        """The most tokens that must share a micro-batch."""
        return int(json.loads((self.folder / "summary.json").read_bytes())["longest"])

    @staticmethod
    def exists(folder: Path) -> bool:
        """Whether it is there as it was written. A scratch purge takes single files."""
        written = manifest.read(folder) or released.adopt(folder)
        return bool(written and manifest.holds(folder, written))
