"""Reading metrics.jsonl, which may still be growing, or have damaged lines."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

from pydantic import BaseModel

from launcher.config.fields import format_size
from launcher.runs.folder import Setup

Line = dict[str, Any]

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


def eval_loss(metrics: Path) -> float | None:
    """The newest, however far back it lies."""
    return next((line["eval_loss"] for line in _newest_first(metrics, "eval_loss")), None)


def eval_losses(metrics: Path) -> list[float]:
    """From the one before training on, or none if that is lost."""
    lines = list(_newest_first(metrics, "eval_loss"))[::-1]
    return [line["eval_loss"] for line in lines] if lines and lines[0]["step"] == 0 else []


def _newest_first(metrics: Path, key: str) -> Iterator[Line]:
    word, cut = f'"{key}":'.encode(), b""
    with suppress(FileNotFoundError, IsADirectoryError), metrics.open("rb") as file:
        for end in range(file.seek(0, os.SEEK_END), 0, -_BLOCK):
            start = file.seek(max(0, end - _BLOCK))
            lines = (file.read(end - start) + cut).split(b"\n")
            cut = lines.pop(0) if start else b""
            found = _intact(text for text in reversed(lines) if word in text)
            yield from (line for line in found if key in line)


def _intact(lines: Iterable[bytes]) -> Iterator[Line]:
    for text in lines:
        try:
            line = json.loads(text.decode())
        except ValueError:
            continue
        whole = isinstance(line, dict) and "step" in line
        if whole and ("loss" not in line or {"tokens", "seconds"} <= line.keys()):
            yield line
