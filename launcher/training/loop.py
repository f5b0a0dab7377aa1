"""The training loop."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from launcher.config.schema import TrainConfig
from launcher.data.batches import (
    checkpoint_due,
    evaluation_due,
    step_examples,
    steps_per_epoch,
    total_steps,
    warmup_steps,
)
from launcher.data.cache import Examples
from launcher.distributed.control import Control
from launcher.distributed.main_rank import on_main
from launcher.distributed.world import World
from launcher.engines.engine import Engine, ProximalTerm
from launcher.errors import InputError
from launcher.events import Evaluated, Listener, Saved, Step, emit
from launcher.runs import pausing
from launcher.runs.exhibits import Exhibit
from launcher.tasks.task import BetweenSteps, Stopped, Task
from launcher.training.callbacks import Callbacks
from launcher.training.checkpoints import Checkpoints, TrainState
from launcher.training.failures import not_finite
from launcher.training.passes import Passes
from launcher.training.peak_memory import peak_memory
from launcher.training.schedule import learning_rate
from launcher.training.stopping import StopRules
from launcher.training.utilization import FlopMeter

LOSS_SCALE_STEPS = 500
"""The loss scale doubles this often."""


@dataclass
class Loop:
    task: Task
    engine: Engine
    checkpoints: Checkpoints
    listeners: list[Listener]
    examples: Examples
    held_out: Examples | None
    train: TrainConfig
    shuffle: bool
    token_budget: int
    scales_loss: bool
    world: World
    control: Control
    meter: FlopMeter | None = None
    proximal: ProximalTerm | None = None
    callbacks: Callbacks | None = None
    rules: StopRules | None = None
    on_queries: Callable[[int, Sequence[float | None]], None] | None = None
    """Rank 0 gives it each evaluation's step, and its figures by query."""
    on_exhibit: Callable[[int, Exhibit], None] | None = None
    """Rank 0 gives it those of the evaluations, or without held-out rows those of some steps."""
    stopping: bool = False
    """Whether the ranks have agreed to stop."""
    save_due: bool = False
    """Whether they have agreed that the clock asks for a checkpoint."""
    save_requested: bool = False
    """Whether a callback does."""
    saved_at: float = 0.0
    finish_seen: bool = False
    """Whether rank 0 has told the others of `finish`. It takes effect after a step."""
    peak_memory: int = 0
    """Of the fullest rank, when the ranks last agreed."""
    seconds_at_peak: float = math.nan
    """What the ranks' work up to then, from the agreement before, would take at their peak."""

    @property
    def steps(self) -> int:
        return total_steps(self.train, len(self.examples))

    @property
    def passes(self) -> Passes:
        return Passes(self.engine, self.token_budget, self.world, self.control)

    def start(self, file: Path, trained: Iterable[int] | None = None) -> None:
        """Show the task the model before anything is trained or restored. By default it is
        shown all examples that the steps take, else those `trained`; and all held-out ones."""

        def needed() -> list[tuple[Examples, list[int]]]:
            size = len(self.examples)
            steps = range(1, min(self.steps, steps_per_epoch(self.train, size)) + 1)
            taken = (i for n in steps for i in step_examples(self.train, size, n, self.shuffle))
            splits = [(self.examples, list(taken if trained is None else trained))]
            if self.held_out is not None:
                splits.append((self.held_out, list(range(len(self.held_out)))))
            return splits

        self.task.module.eval()
        self.task.start(self.passes, needed, file)

    def run(self, progress: TrainState) -> bool:
        """Train from `progress` on. False if a signal or a pause stopped that, after saving."""
        self.saved_at = time.monotonic()
        try:
            return self._run(progress)
        except BetweenSteps:
            self._save(progress)
            raise

    def _run(self, progress: TrainState) -> bool:
        while True:
            self.call_back(progress)
            figures = None
            if self._evaluation_due(progress) and not self.stopping:
                figures = self.evaluate(progress)
                self.call_back(progress)
            self._evaluate_for_pause(progress.step, figures)
            last = self._is_last(progress)
            paused = bool(self.rules and self.rules.pauses(progress.step))
            if last or paused or self.stopping or self._checkpoint_due(progress):
                self._save(progress)
            if last or self.stopping:
                return last and not self._evaluation_due(progress)
            if progress.stopped_by:  # A callback may stop when it hears of the checkpoint.
                continue
            if paused:
                return False
            self._step(progress)

    def ended_by(self, progress: TrainState) -> str | None:
        """What makes this step the last, though the run's length has more."""
        if progress.stopped_by:
            return f"the callback {progress.stopped_by}"
        if not self.rules or progress.step == self.steps or not self._has_trained(progress):
            return None
        if self.rules.is_out_of_patience(progress):
            return "early stopping"
        return "`finish`" if self.rules.finishes(progress.step) else None

    def call_back(self, progress: TrainState) -> None:
        """Give the callbacks the events since the last call. All ranks learn what they ask for."""
        if not self.callbacks:
            return
        deliver = partial(self.callbacks.deliver, progress.step, progress.callback_states)
        requests = on_main(self.world, deliver)
        self.save_requested |= "save" in requests
        if "stop" in requests and not self._is_last(progress):
            if not self._has_trained(progress):
                raise InputError(
                    f"callbacks: {requests['stop']} stopped training at step {progress.step}, "
                    "before any weight had changed, so there is no result."
                )
            progress.stopped_by = requests["stop"]

    def _save(self, progress: TrainState) -> None:
        if progress.step != self.checkpoints.saved_step:
            self.checkpoints.save(progress)
            folder = self.checkpoints.folder(progress.step)
            emit(Saved(step=progress.step, path=folder), *self.listeners)
        if self.callbacks and progress.step:
            self.call_back(progress)
            self.checkpoints.amend(progress)
        self.saved_at, self.save_due, self.save_requested = time.monotonic(), False, False

    def _step(self, progress: TrainState) -> None:
        started, step = time.perf_counter(), progress.step + 1
        indices = step_examples(self.train, len(self.examples), step, self.shuffle)
        try:
            work = self.task.work(self.examples, indices, step)
        except Stopped:
            self.stopping = True
            return
        count = work.count or self.task.count(self.examples, indices)
        rate = learning_rate(self.train, step, self.steps)
        self.task.module.train()
        while True:
            scale = progress.loss_scale if self.scales_loss else 1.0
            seed = hash((self.train.seed, step))
            losses = self.passes.backward(work, len(indices), count, scale, seed)
            # Against weight decay alone, the proximal term would pass for something learned.
            if self.proximal and progress.had_gradient:
                self.engine.add_proximal_gradient(self.proximal, scale)
            norm = self.engine.step(rate, scale)
            loss = self._total(self._agree(losses), self.examples, indices, "step", step) / count
            if math.isfinite(norm):
                break
            if scale <= 1:
                what, rows = f"The gradient of step {step}", map(self.examples.origin, indices)
                raise not_finite(what, rows, float16=self.scales_loss, updated=step > 1)
            progress.loss_scale /= 2  # The step is done again, so that no example is lost.
        if self.scales_loss and step % LOSS_SCALE_STEPS == 0:
            progress.loss_scale *= 2
        progress.step, progress.had_gradient = step, progress.had_gradient or norm > 0
        if self.rules and self.finish_seen:
            self.rules.finish_at = step
        tokens, figures = work.tokens or sum(map(sum, work.samples.lengths)), work.figures()
        seconds = time.perf_counter() - started
        event = Step(
            step=step,
            epoch=step / steps_per_epoch(self.train, len(self.examples)),
            loss=loss,
            grad_norm=norm,
            learning_rate=rate,
            tokens=tokens,
            seconds=seconds,
            peak_memory=self.peak_memory,
            mfu=None if math.isnan(self.seconds_at_peak) else self.seconds_at_peak / seconds,
            task_metrics=figures,
        )
        emit(event, *self.listeners)
        if self.held_out is None and (step == self.steps or not (step - 1) % -(-self.steps // 10)):
            self._show(step, work.exhibit)

    def _show(self, step: int, exhibit: Exhibit | None) -> None:
        if exhibit and self.on_exhibit:
            on_main(self.world, partial(self.on_exhibit, step, exhibit))

    def evaluate(self, progress: TrainState) -> dict[str, float] | None:
        """If it is interrupted, it leaves no trace, and is done again on resume."""
        if figures := self.figures(progress.step):
            progress.eval_losses[progress.step] = figures["eval_loss"]
            emit(Evaluated(step=progress.step, metrics=figures), *self.listeners)
        return figures

    def _evaluate_for_pause(self, step: int, known: dict[str, float] | None) -> None:
        if not (self.rules and self.rules.lacks_evaluation(step)):
            return
        figures = {} if self.held_out is None else known
        if figures is None and not self.stopping:
            figures = self.figures(step)
        if figures is not None:
            on_main(self.world, partial(pausing.note, self.rules.run, step, figures))
            self.rules.noted.add(step)

    def figures(self, step: int) -> dict[str, float] | None:
        """Of the held-out rows. Nothing if a signal interrupts it."""
        try:
            parts, weights = self.score(step)
        except Stopped:
            self.stopping = True
            return None
        figures = {name: math.fsum(values) / sum(weights) for name, values in parts.items()}
        return {f"eval_{name}": figures[name] for name in ("loss", *figures)}

    @torch.no_grad()
    def score(self, step: int) -> tuple[dict[str, list[float]], list[int]]:
        """Each held-out example's part of each metric, and its weight."""
        examples = self.held_out
        assert examples is not None
        self.task.module.eval()
        evaluation = self.task.evaluation(examples)
        outputs = torch.zeros(0)
        if evaluation.samples:
            outputs = self.passes.outputs(evaluation.samples, self._stop_requested)
        if evaluation.search:
            evaluation.search(outputs, partial(self.passes.outputs, stopping=self._stop_requested))
        parts = {name: values.tolist() for name, values in evaluation.score(outputs).items()}
        self._total(parts["loss"], examples, list(range(len(examples))), "evaluation", step)
        if self.on_queries and evaluation.by_query:
            on_main(self.world, partial(self.on_queries, step, evaluation.by_query()))
        self._show(step, evaluation.exhibit)
        return parts, list(evaluation.weights)

    def _stop_requested(self) -> bool:
        self._agree(torch.zeros(0, device=self.world.device))
        return self.stopping

    def _agree(self, losses: Tensor) -> list[float]:
        """Sum each example's loss over the ranks. Signals, the clock and usage ride along."""
        late = (
            self.world.main and time.monotonic() - self.saved_at >= self.train.checkpoint_interval
        )
        peaks = [0.0] * self.world.size  # A place for each rank, so that a sum tells the largest.
        peaks[self.world.rank] = peak_memory(self.world.device)
        usage = self.meter.take() if self.meter else [0, math.nan]
        finish = bool(self.world.main and self.rules and self.rules.sees_finish())
        riders = [self.control.stop_signal, late, finish, *usage, *peaks]
        message = torch.cat([losses, losses.new_tensor(riders)])
        self.world.all_reduce(message)
        values = message.tolist()
        stop, save_due, finishes, flops, peak_flops, *peaks = values[len(losses) :]
        self.finish_seen |= finishes > 0
        self.seconds_at_peak = flops / peak_flops
        self.stopping, self.save_due, self.peak_memory = stop > 0, save_due > 0, int(max(peaks))
        return values[: len(losses)]

    def _is_last(self, progress: TrainState) -> bool:
        return progress.step == self.steps or self.ended_by(progress) is not None

    def _has_trained(self, progress: TrainState) -> bool:
        """With a warm-up, the rate of step 1 is zero."""
        return progress.step > bool(warmup_steps(self.train, self.steps))

    def _evaluation_due(self, progress: TrainState) -> bool:
        step = progress.step
        regular = evaluation_due(self.train, len(self.examples), step)
        wanted = self.held_out is not None and (regular or self._is_last(progress))
        return wanted and step not in progress.eval_losses

    def _checkpoint_due(self, progress: TrainState) -> bool:
        regular = checkpoint_due(self.train, len(self.examples), progress.step, self.save_due)
        return regular or self.save_requested or [progress.step] == progress.best_first[:1]

    def _total(
        self, losses: list[float], examples: Examples, indices: list[int], kind: str, step: int
    ) -> float:
        if bad := [i for i, loss in zip(indices, losses, strict=True) if not math.isfinite(loss)]:
            what, rows = f"The loss of {kind} {step}", map(examples.origin, bad)
            updated = step > (kind == "step")
            raise not_finite(what, rows, float16=self.scales_loss, updated=updated)
        return math.fsum(losses)
