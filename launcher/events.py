"""What happens in a run, as typed events. Nothing here imports torch.

Every event goes through `emit`: to metrics.jsonl, which the trackers follow, to the log, to the
run's stored warnings, and to the user's callbacks.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

__all__ = ["Evaluated", "Event", "Finished", "Saved", "Step", "Warned"]


@dataclass(frozen=True, kw_only=True)
class Event:
    kind: ClassVar[str]
    step: int
    """How many optimizer steps are done."""
    state: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)
    """What the callback remembers. It must fit JSON, and is saved with each checkpoint."""
    requests: set[str] = field(default_factory=set, init=False, repr=False, compare=False)
    """What the callback has asked for with `stop` and `save`."""

    def stop(self) -> None:
        """End training at this step, as a success."""
        self.requests.add("stop")

    def save(self) -> None:
        """Save a checkpoint of this step."""
        self.requests.add("save")


@dataclass(frozen=True, kw_only=True)
class Step(Event):
    """The optimizer has taken a step."""

    kind = "step"
    NAMES: ClassVar = (
        *("loss", "grad_norm", "learning_rate", "tokens", "seconds", "peak_memory"),
        *("tokens_per_second", "mfu", "epoch"),
    )
    """Of the figures that all tasks have."""
    loss: float
    grad_norm: float
    learning_rate: float
    tokens: int
    seconds: float
    peak_memory: int
    """The most bytes that any rank has held since it started."""
    mfu: float | None = None
    """The FLOPs that the step needed, as a share of its GPUs' peak. None if that is not known."""
    epoch: float | None = None
    """How many passes over the data are done, such as 1.25."""
    task_metrics: dict[str, float] = field(default_factory=dict)
    """The task's own figures, such as GRPO's `reward`."""

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds

    @property
    def metrics(self) -> dict[str, float]:
        """The figures, by their names in metrics.jsonl."""
        figures = {name: getattr(self, name) for name in self.NAMES}
        return {
            name: value for name, value in figures.items() if value is not None
        } | self.task_metrics


@dataclass(frozen=True, kw_only=True)
class Evaluated(Event):
    """The held-out rows were evaluated. At step 0, that is the untrained model."""

    kind = "evaluated"
    metrics: dict[str, float]
    """The figures, by their names in metrics.jsonl: `eval_loss`, and the task's others."""

    @property
    def eval_loss(self) -> float:
        return self.metrics["eval_loss"]


@dataclass(frozen=True, kw_only=True)
class Saved(Event):
    """A checkpoint is on disk, and has been verified."""

    kind = "saved"
    path: Path


@dataclass(frozen=True, kw_only=True)
class Warned(Event):
    kind = "warned"
    step: int = 0
    message: str


@dataclass(frozen=True, kw_only=True)
class Finished(Event):
    """Training is over, and its adapter or model is published at `path`."""

    kind = "finished"
    path: Path


Listener = Callable[[Event], object]


def _print_warning(event: Event) -> None:
    if isinstance(event, Warned):
        print(f"warning: {event.message}", flush=True)


_listeners: ContextVar[tuple[Listener, ...]] = ContextVar("listeners", default=(_print_warning,))


def emit(event: Event, *listeners: Listener) -> None:
    """Give the event to these listeners, and then to all that are `listening`."""
    for listener in (*listeners, *_listeners.get()):
        listener(event)


def warn(message: str) -> None:
    emit(Warned(message=message))


@contextmanager
def listening(*listeners: Listener, alone: bool = False) -> Iterator[None]:
    """They get each event that this thread emits in the block. With `alone`, nobody else does."""
    token = _listeners.set(listeners if alone else (*_listeners.get(), *listeners))
    try:
        yield
    finally:
        _listeners.reset(token)
