"""What the loop needs of a task.

A task says what goes through the model and what the outputs cost. It does not know how that is
spread over ranks and micro-batches, so that cannot change the result.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from launcher.artifacts.pinned import PinnedModel
from launcher.config.schema import Config
from launcher.data.cache import Corpus, Examples, Prepared
from launcher.distributed.control import Control
from launcher.distributed.world import World
from launcher.errors import InputError
from launcher.runs.batching import Batching, Mode
from launcher.runs.exhibits import Exhibit

Forward = Callable[..., Tensor]
"""Calls the task's module, as the engine has wrapped it."""
MicroStep = Sequence[Sequence[int]]
"""For each rank, the numbers of the samples in its micro-batch."""
Needed = Callable[[], list[tuple[Examples, list[int]]]]
"""Gives the examples of each split that the run will take."""


class Stopped(Exception):
    """The ranks agreed to stop in the middle of a pass."""


class BetweenSteps(InputError):
    """All ranks raise it before a step has changed anything, so the run can be saved first."""


@dataclass(frozen=True)
class TaskInputs:
    """What a task is built from."""

    config: Config
    base: PinnedModel
    other_models: Mapping[str, PinnedModel]
    data: Prepared
    model: Any
    """The loaded base, with its adapter if it has one."""
    dtype: torch.dtype
    world: World


@dataclass(frozen=True)
class Samples:
    """What goes through the model, in any order and on any rank. A sample is never divided."""

    lengths: Sequence[Sequence[int]]
    """For each sample, the tokens of each of its sequences."""
    run: Callable[[Forward, MicroStep, int], Tensor]
    """One micro-batch, for that rank. A rank without a sample runs one whose output is unused."""
    together: Mode
    """How several samples share a micro-batch."""
    chunk: int = 1
    """A padded row takes the memory of the next multiple of this many tokens."""


@dataclass(frozen=True)
class Work:
    """A step. Without `joint` or `owners`, each example is one sample."""

    samples: Samples
    losses: Callable[[Tensor, list[int]], Tensor]
    """Of the examples at these places in the step, from the outputs of their micro-batch."""
    joint: bool = False
    """An example's loss depends on other examples. `losses` then gets one row for every sample."""
    owners: Sequence[int] | None = None
    """For each sample, its example's place in the step. `losses` are then those of samples."""
    count: float | None = None
    """What the summed loss is divided by, where the examples alone do not tell."""
    tokens: int | None = None
    """Those that the step has handled, where the samples are only some of them."""
    figures: Callable[[], dict[str, float]] = dict
    """For the step's line. All ranks call it, after the backward pass."""
    exhibit: Exhibit | None = None


@dataclass(frozen=True)
class EvaluationWork:
    samples: Samples | None
    """Nothing if the task has taken its passes itself."""
    score: Callable[[Tensor], dict[str, Tensor]]
    """From one row of output for every sample: each example's part of `loss` and other metrics."""
    weights: Sequence[int]
    """Each example's part of what the sums of those are divided by."""
    search: Callable[[Tensor, Callable[[Samples], Tensor]], None] | None = None
    """It comes before `score`, with the same outputs and a way to get those of further samples."""
    by_query: Callable[[], Sequence[float | None]] | None = None
    """After `score`: the task's `query_metric` of each example that stands for its query."""
    exhibit: Exhibit | None = None
    """`score` may fill it."""


class Runner(Protocol):
    """The model under its engine, for passes without gradients. All ranks make the same calls."""

    @property
    def world(self) -> World: ...

    @property
    def control(self) -> Control: ...

    @property
    def token_budget(self) -> int: ...

    @property
    def in_step(self) -> bool:
        """Whether the model is sharded, so that all ranks must call its layers equally often."""

    def forward(self, *args: Any, **kwargs: Any) -> Tensor: ...

    def outputs(self, samples: Samples) -> Tensor:
        """One row for every sample, on every rank."""

    def weights(self) -> dict[str, Tensor]:
        """A copy of the trainable ones, in the host's memory."""

    def using(self, weights: Mapping[str, Tensor]) -> AbstractContextManager[None]:
        """Meanwhile the model has these trainable weights."""


def batching_warnings(batching: Batching) -> list[str]:
    slow = batching.mode == "single"
    return [f"this model is trained one example at a time, because {batching.reason}"] * slow


class Task(Protocol):
    module: nn.Module
    """What an engine wraps."""
    batching: Batching
    """What `verify` found right."""

    def verify(self, forward: Forward) -> list[str]:
        """Try the optimizations on the wrapped module, drop the wrong ones, and say which."""

    def start(self, runner: Runner, needed: Needed, file: Path) -> None:
        """Note what the untrained model says of the `needed` examples. `file` outlives a job."""
        return None

    def search_in(self, corpus: Corpus | None) -> None:
        """Later evaluations search this one, and not that of the data which it was built with."""
        return None

    def count(self, examples: Examples, indices: Sequence[int]) -> float:
        """What the summed loss of these examples is divided by."""
        return len(indices)

    def trial(self, examples: Examples, index: int) -> Samples:
        """One sample of that example, to try the model on before `start`."""
        return self.work(examples, [index], 0).samples

    def work(self, examples: Examples, indices: Sequence[int], step: int) -> Work:
        """It may raise `Stopped` or `BetweenSteps`."""

    def evaluation(self, examples: Examples) -> EvaluationWork:
        """It may raise `Stopped` or `BetweenSteps`."""
