"""Checkpoints of the first release, whose evaluation losses are only in metrics.jsonl."""

from pathlib import Path
from typing import Any

from launcher.errors import RunError


def eval_losses_from_metrics(
    metrics: Path, intact: list[dict[str, Any]], step: int, keep_best: bool
) -> dict[int, float]:
    lines = [line for line in intact if line["step"] <= step]
    if keep_best:
        # A kill can tear the last line, which the checkpoint does not cover.
        torn = metrics.exists() and metrics.read_bytes().count(b"\n") > len(intact)
        if torn or sum("loss" in line for line in lines) < step:
            raise RunError(
                f"{metrics} is damaged, so the step with the lowest eval_loss is not known. "
                f"Restore the file, or move the checkpoints away to train anew, and submit again."
            )
    return {line["step"]: line["eval_loss"] for line in lines if "eval_loss" in line}
