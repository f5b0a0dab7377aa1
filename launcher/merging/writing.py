"""Rounds merged values, writes them on all cores, and reads them back."""

import ctypes
import os
import random
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
import xxhash

from launcher.artifacts.files import weight_files
from launcher.errors import RunError
from launcher.merging.rounding import Sums, require_range, survival
from launcher.merging.tensors import ANEW, Buffers, Spec, Stored, blocks, cut, open_weights, raw

SAMPLED_TENSORS = 24
Item = TypeVar("Item")
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


class Piece(NamedTuple):
    """Rows of an output tensor. The pieces of one tensor come in order.

    The next piece may take the memory of this one.
    """

    key: str
    start: int
    values: torch.Tensor
    before: torch.Tensor | None = None
    """The base's values in float32, where the adapter may have changed them."""


Task = Callable[[], Iterator[Piece]]
DtypeOf = Callable[[str, torch.dtype | None], torch.dtype]
"""An output tensor's dtype, from its name and its dtype in the base."""


@dataclass
class Merged:
    """A merged model, still to be computed."""

    layout: dict[str, Spec]
    light: dict[str, Callable[[Buffers], Iterator[Piece]]]
    """By output key. These hold a block of rows at a time, so several run at once."""
    heavy: list[Task]
    exact: Callable[[str], torch.Tensor | None]
    """A parameter before rounding, by the model's name for it."""
    untied: bool
    changing: list[Task] = field(default_factory=list)
    """The tasks whose first pieces show what the adapter does to each tensor."""
    config_changes: dict[str, Any] = field(default_factory=dict)
    copies: dict[str, Stored] = field(default_factory=dict)
    """The output's tensors that must equal one that the adapter holds whole."""
    probe_seconds: list[float] = field(default_factory=list)


@dataclass
class Written:
    sums: Sums
    digest: xxhash.xxh3_64 = field(default_factory=xxhash.xxh3_64)


def workers() -> int:
    return min(len(os.sched_getaffinity(0)), 8)


def in_parallel(work: Callable[[Item, Buffers], None], items: list[Item]) -> None:
    buffers: dict[int, Buffers] = defaultdict(Buffers)

    def do(number: int) -> None:
        work(items[number], buffers[threading.get_ident()])
        # glibc does not reuse all of torch's aligned blocks, so memory would grow with the model.
        if number % 8 == 0 and _malloc_trim:
            _malloc_trim(0)

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    pool = ThreadPoolExecutor(workers())
    try:
        list(pool.map(do, range(len(items))))
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)


def sample(merged: Merged) -> list[Sums]:
    """What rounding would do to the first rows of some changed tensors. Nothing is written."""
    # Even strides might meet the same projection in every layer.
    tasks = random.Random(0).sample(merged.changing, len(merged.changing))
    found = _measured(merged, tasks[:SAMPLED_TENSORS])
    if found and survival(found).is_borderline:
        found += _measured(merged, tasks[SAMPLED_TENSORS:])
    return found


def _measured(merged: Merged, tasks: list[Task]) -> list[Sums]:
    found: dict[int, Sums] = {}

    def measure(number: int, buffers: Buffers) -> None:
        key, _, values, before = next(tasks[number]())
        if before is not None:
            rows, found[number] = blocks(tuple(values.shape))[0], Sums(key)
            exact = cut(values, rows)
            found[number].add(cut(before, rows), exact, exact.to(merged.layout[key].dtype), buffers)

    if merged.heavy:
        for number in range(len(tasks)):
            measure(number, ANEW)
    else:
        in_parallel(measure, list(range(len(tasks))))
    return [sums for _, sums in sorted(found.items()) if sums.uu]


def write(
    merged: Merged, targets: dict[str, Stored], advance: Callable[[int], None]
) -> dict[str, Written]:
    written = {key: Written(Sums(key)) for key in targets}

    def run(pieces: Iterator[Piece], buffers: Buffers) -> None:
        for key, start, values, before in pieces:
            for rows in blocks(tuple(values.shape)):
                exact = cut(values, rows)
                rounded = buffers.cast("file", exact, targets[key].dtype).contiguous()
                targets[key].write(start + rows.start, rounded)
                written[key].digest.update(raw(rounded))
                if before is not None and before is not values:
                    started = time.perf_counter()
                    written[key].sums.add(cut(before, rows), exact, rounded, buffers)
                    merged.probe_seconds.append(time.perf_counter() - started)
                elif rounded.dtype == torch.float16 != exact.dtype:
                    require_range(key, exact, rounded)
                advance(rounded.nbytes)

    light = [key for key in across_files(targets) if key in merged.light]
    in_parallel(lambda key, buffers: run(merged.light[key](buffers), buffers), light)
    buffers = Buffers()
    for task in merged.heavy:
        run(task(), buffers)
    return written


def across_files(targets: dict[str, Stored]) -> list[str]:
    """An order in which all files fill at the same pace. A file takes one write at a time."""
    places = {key: one.place for key, one in targets.items() if isinstance(one.place, tuple)}
    sizes = {path: path.stat().st_size for path, _ in places.values()}
    return sorted(places, key=lambda key: places[key][1] / sizes[places[key][0]])


def read_back(folder: Path, merged: Merged, written: dict[str, Written]) -> None:
    """The finished files, opened afresh, must hold the very bits that were computed."""
    found = open_weights(weight_files(folder))
    if {key: Spec(t.dtype, t.shape) for key, t in found.items()} != merged.layout:
        raise RunError(f"The files in {folder} do not list the tensors that were written.")

    def check(key: str, buffers: Buffers) -> None:
        digest = xxhash.xxh3_64()
        for rows in blocks(found[key].shape):
            values = found[key].read(rows, buffers)
            digest.update(raw(values))
            saved = merged.copies.get(key)
            if saved and not values.equal(saved.read(rows).to(values.dtype)):
                raise RunError(f"{key} was read back with other values than the adapter holds.")
        if digest.digest() != written[key].digest.digest():
            raise RunError(
                f"{key} was read back with other values than were written. "
                f"Check the disk under {folder.parent}, and merge again."
            )

    in_parallel(check, list(found))
