"""Checkpoints of the first release, whose evaluation losses are only in metrics.jsonl."""

from launcher.errors import RunError
from launcher.runs.folder import RunFolder
from launcher.runs.metrics import read
from launcher.training.metrics import parsed


def eval_losses_from_metrics(run: RunFolder, step: int, keep_best: bool) -> dict[int, float]:
    lines = [line for line in read(run.metrics) if line["step"] <= step]
    if keep_best:
        # A kill can tear the last line, which the checkpoint does not cover.
        content = run.metrics.read_bytes() if run.metrics.exists() else b""
        torn = not all(map(parsed, content.split(b"\n")[:-1]))
        if torn or sum("loss" in line for line in lines) < step:
            raise RunError(
                f"{run.metrics} is damaged, so the step with the lowest eval_loss is not known. "
                f"Restore the file, or move {run.checkpoints} away to train anew, and submit again."
            )
    return {line["step"]: line["eval_loss"] for line in lines if "eval_loss" in line}
