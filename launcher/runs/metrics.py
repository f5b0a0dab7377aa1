"""Reading metrics.jsonl, which may still be growing, or have damaged lines."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice, takewhile
from pathlib import Path
from statistics import fmean
from typing import Any

from pydantic import BaseModel

from launcher.config.fields import format_size
from launcher.runs.folder import Setup

Line = dict[str, Any]

POOL_SIZE = "pool_size"
"""How many passages a query was ranked among. It goes with the metrics, but is none."""
_BLOCK = 2**16


class Progress(BaseModel):
    step: int = 0
    loss: float | None = None
    tokens_per_second: float | None = None
    mfu: float | None = None
    seconds_per_step: float | None = None
    peak_memory: int | None = None

    def seconds_left(self, setup: Setup) -> float | None:
        if not self.seconds_per_step:
            return None
        return (setup.steps - self.step) * self.seconds_per_step / setup.at_once


def read(metrics: Path) -> list[Line]:
    return list(_intact(metrics.read_bytes().split(b"\n"))) if metrics.is_file() else []


def progress(metrics: Path) -> Progress:
    """How far training has come. Only the file's end is read."""
    return summary(list(islice(_newest_first(metrics, "loss"), 20)))


def summary(steps: list[Line]) -> Progress:
    """Of these steps' lines, the newest first. The rates are those of all of them together."""
    found = Progress()
    if steps:
        found.step, found.loss = steps[0]["step"], steps[0]["loss"]
        found.peak_memory = steps[0].get("peak_memory")
        found.seconds_per_step = fmean(line["seconds"] for line in steps)
        found.tokens_per_second = fmean(line["tokens"] for line in steps) / found.seconds_per_step
    if known := [line for line in steps if "mfu" in line]:
        found.mfu = fmean([line["mfu"] for line in known], [line["seconds"] for line in known])
    return found


def beside_estimate(peak: int, estimated: int | None) -> str:
    estimate = f" (estimated {format_size(estimated)})" if estimated else ""
    return f"{format_size(peak)} per rank{estimate}"


def evaluations(metrics: Path) -> Iterator[Line]:
    """The newest first. The file is read from its end, and only as far as they are taken."""
    return _newest_first(metrics, "eval_loss")


def evaluation_at(metrics: Path, step: int) -> Line | None:
    if step:
        return next((line for line in evaluations(metrics) if line["step"] == step), None)
    with suppress(FileNotFoundError, IsADirectoryError), metrics.open("rb") as file:
        first = takewhile(lambda line: line["step"] == 0, _intact(file))
        return next((line for line in first if "eval_loss" in line), None)
    return None


def held_out(line: Line) -> dict[str, float]:
    """The figures of an evaluation's line, such as `eval_loss`."""
    named = {key: value for key, value in line.items() if key.startswith("eval_")}
    return {key: value for key, value in named.items() if isinstance(value, int | float)}


def in_words(name: str, value: float) -> str:
    """A held-out figure."""
    return f"{value:,.0f}" if name.removeprefix("eval_") == POOL_SIZE else f"{value:.4f}"


def _newest_first(metrics: Path, key: str) -> Iterator[Line]:
    word, cut = f'"{key}":'.encode(), b""
    with suppress(FileNotFoundError, IsADirectoryError), metrics.open("rb") as file:
        for end in range(file.seek(0, os.SEEK_END), 0, -_BLOCK):
            start = file.seek(max(0, end - _BLOCK))
            block = file.read(end - start) + cut
            cut = block.partition(b"\n")[0] if start else b""
            found = _intact(_lines_with(word, block, len(cut)))
            yield from (line for line in found if key in line)


def _lines_with(word: bytes, block: bytes, start: int) -> Iterator[bytes]:
    """Last to first. Searching is many times faster than splitting where such lines are rare."""
    end = len(block)
    while (place := block.rfind(word, start, end)) >= 0:
        after = block.find(b"\n", place)
        end = block.rfind(b"\n", 0, place) + 1
        yield block[end : after if after >= 0 else None]


def _intact(lines: Iterable[bytes]) -> Iterator[Line]:
    for text in lines:
        try:
            line = json.loads(text.decode())
        except ValueError:
            continue
        whole = isinstance(line, dict) and "step" in line
        if whole and ("loss" not in line or {"tokens", "seconds"} <= line.keys()):
            yield line
