"""Reading metrics.jsonl, which may still be growing."""

import json
from pathlib import Path
from statistics import fmean
from typing import Any

from pydantic import BaseModel

from launcher.runs.folder import Setup
from launcher.runs.logs import last_lines

Line = dict[str, Any]


class Progress(BaseModel):
    step: int = 0
    loss: float | None = None
    eval_loss: float | None = None
    tokens_per_second: float | None = None
    seconds_per_step: float | None = None

    def seconds_left(self, setup: Setup) -> float | None:
        if not self.seconds_per_step:
            return None
        return (setup.steps - self.step) * self.seconds_per_step / setup.at_once


def read(metrics: Path) -> list[Line]:
    return _whole(metrics.read_text(encoding="utf-8").splitlines()) if metrics.exists() else []


def progress(metrics: Path) -> Progress:
    """How far training has come. Only the file's end is read."""
    lines = _whole(last_lines(metrics))
    steps = [line for line in lines if "loss" in line][-20:]
    evaluations = [line["eval_loss"] for line in lines if "eval_loss" in line]
    found = Progress(eval_loss=evaluations[-1] if evaluations else None)
    if steps:
        found.step, found.loss = steps[-1]["step"], steps[-1]["loss"]
        found.seconds_per_step = fmean(line["seconds"] for line in steps)
        found.tokens_per_second = fmean(line["tokens"] for line in steps) / found.seconds_per_step
    return found


def _whole(lines: list[str]) -> list[Line]:
    return [json.loads(line) for line in lines if line.endswith("}")]
