"""Chooses the rows of each split. Every choice rests on a row's content, so none needs a seed."""

import numpy as np
from numpy.typing import NDArray

from launcher.data.cache import row_ends
from launcher.runs.plan import PinnedFile

Index = NDArray[np.int64]


def split(
    rows: NDArray[np.void], files: list[PinnedFile], eval_size: float | None
) -> dict[str, Index]:
    """The numbers of the train and eval rows. No prompt is in both splits."""
    hashes = rows["prompt"]
    if eval_size is None or not len(rows):
        held_out = np.array([file.side == "eval" for file in files])[rows["file"]]
    elif eval_size < 1:
        held_out = hashes < np.uint64(eval_size * 2**64)
    else:
        held_out = up_to(rows, int(eval_size))
    return {"train": np.flatnonzero(~held_out), "eval": np.flatnonzero(held_out)}


def up_to(rows: NDArray[np.void], count: int) -> NDArray[np.bool_]:
    """The examples of that many rows, and of all others with their prompts."""
    prompts = rows["prompt"]
    chosen: NDArray[np.bool_] = prompts <= np.sort(prompts[row_ends(rows)])[:count][-1]
    return chosen


def weigh(index: Index, rows: NDArray[np.void], files: list[PinnedFile]) -> Index:
    """Each source's rows as many times as its weight says; a fraction takes that share of them."""
    source_of_row = np.array([file.source for file in files])[rows["file"][index]]
    parts = []
    for source, weight in {file.source: file.weight for file in files}.items():
        own = index[source_of_row == source]
        whole, extra = divmod(max(1, round(weight * len(own))), max(1, len(own)))
        # The low bits, because the high ones have decided the split.
        drawn = np.argsort(rows["hash"][own].astype(np.uint32), kind="stable")[:extra]
        parts += [np.tile(own, whole), own[np.sort(drawn)]]
    return np.concatenate(parts)
