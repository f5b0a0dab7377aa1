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
    with suppress(InputError):
        config, last = run.config(), metrics.progress(run.metrics).step
        if last and not config.federated:
            best = best_step(run, last) if config.train.keep_best else None
            return Delivery(step=best or last, last_step=last)
    return None


def best_step(run: RunFolder, last: int) -> int | None:
    """The trained step up to `last` with the lowest held-out loss, and of equal ones the first."""
    lines = metrics.evaluations(run.metrics)
    losses = ((one["eval_loss"], one["step"]) for one in lines if 0 < one["step"] <= last)
    return min(losses, default=(0, None))[1]


def best_checkpoint(run: RunFolder) -> int | None:
    """Of those on disk: the best under `keep_best`, and otherwise the newest."""
    steps = run.checkpoint_steps()
    with suppress(InputError):
        if steps and run.config().train.keep_best and (best := best_step(run, steps[-1])) in steps:
            return best
    return max(steps, default=None)
