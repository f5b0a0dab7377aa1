"""The training loop."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from launcher.config.schema import Train
from launcher.data.batches import deal, step_examples, total_steps
from launcher.data.cache import Examples
from launcher.engines.engine import Engine
from launcher.errors import RunError
from launcher.tasks.task import Task
from launcher.training.checkpoints import Checkpoints, Progress
from launcher.training.control import Control
from launcher.training.metrics import Metrics
from launcher.training.schedule import learning_rate
from launcher.training.world import World

EVAL_EXAMPLES_PER_RANK = 256
"""Evaluation deals this many at a time, because dealing is slow for very many."""
LOSS_SCALE_STEPS = 500
"""The loss scale doubles this often."""


@dataclass
class Loop:
    task: Task
    engine: Engine
    checkpoints: Checkpoints
    metrics: Metrics
    examples: Examples
    held_out: Examples | None
    train: Train
    shuffle: bool
    token_budget: int
    scales_loss: bool
    world: World
    control: Control
    stopping: bool = False
    """Whether the ranks have agreed to stop."""
    save_due: bool = False
    """Whether they have agreed that the clock asks for a checkpoint."""
    saved_at: float = 0.0

    @property
    def steps(self) -> int:
        return total_steps(self.train, len(self.examples))

    def run(self, progress: Progress) -> bool:
        """Train from `progress` on. False if a signal stopped that, after saving."""
        self.saved_at = time.monotonic()
        while True:
            last = progress.step == self.steps
            if self._evaluation_due(progress) and not self.stopping:
                self.evaluate(progress)
            if last or self.stopping or self._checkpoint_due(progress):
                self.checkpoints.save(progress)
                self.saved_at, self.save_due = time.monotonic(), False
            if last or self.stopping:
                return last and not self._evaluation_due(progress)
            self._step(progress)

    def _step(self, progress: Progress) -> None:
        started, step = time.perf_counter(), progress.step + 1
        indices = step_examples(self.train, len(self.examples), step, self.shuffle)
        count = self.task.count(self.examples, indices)
        rate = learning_rate(self.train, step, self.steps)
        self.task.module.train()
        while True:
            scale = progress.loss_scale if self.scales_loss else 1.0
            torch.manual_seed(hash((self.train.seed, step, self.world.rank)))  # For dropout.
            losses = torch.zeros(len(indices), device=self.world.device)
            for own, batch, last in self._micro_batches(self.examples, indices):
                with self.engine.accumulating(last):
                    summed = self.engine.forward(batch)
                    self.engine.backward(summed.sum() * (bool(own) / count), scale)
                losses[own] = summed.detach()[: len(own)]
            norm = self.engine.step(rate, scale)
            loss = self._agree(losses, self.examples, indices, f"step {step}") / count
            if math.isfinite(norm):
                break
            if scale <= 1:
                raise _not_finite(f"The gradient of step {step}", self.examples, indices)
            progress.loss_scale /= 2  # The step is done again, so that no example is lost.
        if self.scales_loss and step % LOSS_SCALE_STEPS == 0:
            progress.loss_scale *= 2
        progress.step = step
        tokens = int(self.examples.lengths[indices].sum())
        self.metrics.step(step, loss, norm, rate, tokens, time.perf_counter() - started)

    @torch.no_grad()
    def evaluate(self, progress: Progress) -> None:
        """If it is interrupted, it leaves no trace, and is done again on resume."""
        examples = self.held_out
        assert examples is not None
        self.task.module.eval()
        everything, total = list(range(len(examples))), 0.0
        size = EVAL_EXAMPLES_PER_RANK * self.world.size
        for indices in (everything[start : start + size] for start in everything[::size]):
            for own, batch, _ in self._micro_batches(examples, indices):
                if self.stopping:
                    return
                losses = torch.zeros(len(indices), device=self.world.device)
                losses[own] = self.engine.forward(batch)[: len(own)]
                total += self._agree(losses, examples, indices, f"evaluation {progress.step}")
        progress.eval_losses[progress.step] = total / self.task.count(examples, everything)
        self.metrics.evaluation(progress.step, progress.eval_losses[progress.step])

    _evaluate = evaluate  # Until evaluation/scoring.py uses the public name.

    def _micro_batches(
        self, examples: Examples, indices: list[int]
    ) -> Iterator[tuple[list[int], Any, bool]]:
        """This rank's positions in `indices`, their batch, and whether it is the last."""
        budget = self.token_budget if self.task.packs else 1
        turns = deal(examples.lengths[indices].tolist(), self.world.size, budget)
        for turn in turns:
            members = [[indices[position] for position in part] for part in turn]
            batch = self.task.micro_batch(examples, members, self.world.rank)
            yield turn[self.world.rank], batch, turn is turns[-1]
            self.control.beat()

    def _agree(self, losses: Tensor, examples: Examples, indices: list[int], when: str) -> float:
        """Sum the examples' losses over the ranks. Stop signals and the clock ride along."""
        late = (
            self.world.main and time.monotonic() - self.saved_at >= self.train.checkpoint_interval
        )
        message = torch.cat([losses, losses.new_tensor([self.control.stop_signal, late])])
        dist.all_reduce(message)
        *values, stop, save_due = message.tolist()
        self.stopping, self.save_due = stop > 0, save_due > 0
        if bad := [i for i, value in zip(indices, values, strict=True) if not math.isfinite(value)]:
            raise _not_finite(f"The loss of {when}", examples, bad)
        return math.fsum(values)

    def _evaluation_due(self, progress: Progress) -> bool:
        step, every = progress.step, self.train.eval_steps or self.steps
        wanted = self.held_out is not None and (step % every == 0 or step == self.steps)
        return wanted and step not in progress.eval_losses

    def _checkpoint_due(self, progress: Progress) -> bool:
        every = self.train.checkpoint_steps
        regular = progress.step % every == 0 if every else self.save_due
        return regular or [progress.step] == progress.best_first[:1]


def _not_finite(what: str, examples: Examples, indices: list[int]) -> RunError:
    rows = ", ".join(examples.origin(index) for index in indices[:16])
    more = f" and {len(indices) - 16} more" if len(indices) > 16 else ""
    return RunError(
        f"{what} is not finite, on the rows {rows}{more}. Look at those rows, lower "
        "train.learning_rate, or use a model.dtype other than float16."
    )
