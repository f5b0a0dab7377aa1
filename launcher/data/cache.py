"""Tokenized data on disk, as the ranks read it: memory-mapped, and never changed once written.

ids.bin, trained.bin    the tokens of all examples, end to end
rows.npy                where each example lies in those, and where it came from
train.npy, eval.npy     the rows of each side, repeated or thinned by their source's weight
cache.json              the format, the source files and what the tokenizer added
summary.json            the counts that the plan shows
tokenizer/              the tokenizer, with the new tokens and the template that was used
"""

import json
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from launcher.errors import RunError

FORMAT = 1
"""Part of the cache's key. Raise it with any change to the files or to how rows become tokens."""

ID = np.dtype("<i4")
ROW = np.dtype(
    [("length", "<i4"), ("labels", "<i4"), ("file", "<i4"), ("line", "<i8"), ("hash", "<u8")]
)


class Examples:
    """One side of the data, in file order."""

    def __init__(self, folder: Path, side: str, files: list[str]) -> None:
        self._files = files
        self._ids = np.memmap(folder / "ids.bin", ID, mode="r")
        self._trained = np.memmap(folder / "trained.bin", np.bool_, mode="r")
        self._rows = np.load(folder / "rows.npy", mmap_mode="r")
        self._index = np.load(folder / f"{side}.npy", mmap_mode="r")
        self._ends = np.cumsum(self._rows["length"], dtype=np.int64)[self._index]
        self.lengths: NDArray[np.int64] = np.array(self._rows["length"][self._index], np.int64)
        self.label_counts: NDArray[np.int64] = np.array(self._rows["labels"][self._index], np.int64)

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, i: int) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """The token ids, and for each whether it is predicted from those before it."""
        tokens = slice(self._ends[i] - self.lengths[i], self._ends[i])
        return np.array(self._ids[tokens], np.int64), np.array(self._trained[tokens])

    def origin(self, i: int) -> str:
        row = self._rows[self._index[i]]
        return f"{self._files[row['file']]}:{row['line']}"


class Prepared:
    def __init__(self, folder: Path) -> None:
        if not self.exists(folder):
            raise RunError(f"{folder}: the tokenized data is missing. Submit the run again.")
        about = json.loads((folder / "cache.json").read_text(encoding="utf-8"))
        if about["format"] != FORMAT:
            raise RunError(f"{folder}: another version tokenized this data. Submit the run again.")
        self.folder = folder
        self.tokenizer_folder = folder / "tokenizer"
        self.vocabulary: int = about["vocabulary"]
        self.new_token_ids: list[int] = about["new_token_ids"]
        self.stop_token_ids: list[int] = about["stop_token_ids"]
        self.train = Examples(folder, "train", about["files"])
        self.eval = Examples(folder, "eval", about["files"]) or None

    @staticmethod
    def exists(folder: Path) -> bool:
        return (folder / "cache.json").is_file()
