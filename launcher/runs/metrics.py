"""Reading how far training has come from the end of metrics.jsonl."""

import json
from pathlib import Path
from statistics import fmean

from pydantic import BaseModel

from launcher.runs.logs import last_lines


class Progress(BaseModel):
    step: int = 0
    loss: float | None = None
    eval_loss: float | None = None
    tokens_per_second: float | None = None
    seconds_per_step: float | None = None


def progress(metrics: Path) -> Progress:
    lines = [json.loads(line) for line in last_lines(metrics) if line.endswith("}")]
    steps = [line for line in lines if "loss" in line][-20:]
    evaluations = [line["eval_loss"] for line in lines if "eval_loss" in line]
    found = Progress(eval_loss=evaluations[-1] if evaluations else None)
    if steps:
        found.step, found.loss = steps[-1]["step"], steps[-1]["loss"]
        found.seconds_per_step = fmean(line["seconds"] for line in steps)
        found.tokens_per_second = fmean(line["tokens"] for line in steps) / found.seconds_per_step
    return found
