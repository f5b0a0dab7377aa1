"""Which step a run's result is, and why its training ended."""

from contextlib import suppress
from typing import Literal

from pydantic import BaseModel

from launcher.errors import InputError
from launcher.runs import length, metrics
from launcher.runs.folder import RunFolder

RECORD = "delivery"


class Delivery(BaseModel):
    format: Literal[1] = 1
    step: int
    """The step whose weights the result holds."""
    last_step: int
    ended_by: str | None = None
    """What ended training before its full length, such as "early stopping"."""

    @property
    def early_end(self) -> str | None:
        return self.ended_by and f"{self.ended_by} ended it at step {self.last_step}"


def read(run: RunFolder) -> Delivery | None:
    """Nothing before training has completed. During an extension, that of the earlier result."""
    recorded = run.read(RECORD, Delivery)
    if run.record("train").state == "completed":
        return recorded or from_metrics(run)
    return recorded if recorded and (length.is_extending(run) or run.result.exists()) else None


def from_metrics(run: RunFolder) -> Delivery | None:
    """What a run that ends at its last line delivers. A federated run has no such step."""
    with suppress(InputError, ValueError):
        config, lines = run.config(), metrics.read(run.metrics)
        last = max(line["step"] for line in lines)
        losses = [(one["eval_loss"], one["step"]) for one in lines if "eval_loss" in one]
        best = min((one for one in losses if one[1]), default=(0, last))[1]
        if not config.federated:
            return Delivery(step=best if config.train.keep_best else last, last_step=last)
    return None


def best_checkpoint(run: RunFolder) -> int | None:
    """Of those on disk, the one that the run would deliver if it ended now."""
    steps, found = run.checkpoint_steps(), from_metrics(run)
    return found.step if found and found.step in steps else max(steps, default=None)
