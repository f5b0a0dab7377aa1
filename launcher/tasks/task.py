"""What the loop needs of a task.

A task says what goes through the model and what the outputs cost. It does not know how that is
spread over ranks and micro-batches, so that cannot change the result.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from launcher.artifacts.pinned import PinnedModel
from launcher.config.schema import Config
from launcher.data.cache import Corpus, Examples, Prepared
from launcher.distributed.world import World
from launcher.runs.batching import Batching, Mode

Forward = Callable[..., Tensor]
"""Calls the task's module, as the engine has wrapped it."""
MicroStep = Sequence[Sequence[int]]
"""For each rank, the numbers of the samples in its micro-batch."""


@dataclass(frozen=True)
class TaskInputs:
    """What a task is built from."""

    config: Config
    base: PinnedModel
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
    """A step. Without `joint`, each example is one sample."""

    samples: Samples
    losses: Callable[[Tensor, list[int]], Tensor]
    """Of the examples at these places in the step, from the outputs of their micro-batch."""
    joint: bool = False
    """An example's loss depends on other examples. `losses` then gets one row for every sample."""


@dataclass(frozen=True)
class EvaluationWork:
    samples: Samples
    score: Callable[[Tensor], dict[str, Tensor]]
    """From one row of output for every sample: each example's part of `loss` and other metrics."""
    weights: Sequence[int]
    """Each example's part of what the sums of those are divided by."""
    search: Callable[[Tensor, Callable[[Samples], Tensor]], None] | None = None
    """It comes before `score`, with the same outputs and a way to get those of further samples."""
    by_query: Callable[[], Sequence[float | None]] | None = None
    """After `score`: the task's `query_metric` of each example that stands for its query."""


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

    def start(
        self,
        outputs: Callable[[Samples], Tensor],
        needed: Callable[[], list[tuple[Examples, list[int]]]],
        file: Path,
        world: World,
    ) -> None:
        """Note what the untrained model says of the `needed` examples. `file` outlives a job."""
        return None

    def search_in(self, corpus: Corpus | None) -> None:
        """Later evaluations search this one, and not that of the data which it was built with."""
        return None

    def count(self, examples: Examples, indices: Sequence[int]) -> int:
        """What the summed loss of these examples is divided by."""
        return len(indices)

    def work(self, examples: Examples, indices: Sequence[int], step: int) -> Work: ...

    def evaluation(self, examples: Examples) -> EvaluationWork: ...
