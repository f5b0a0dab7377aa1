"""Checkpoints: the trained weights and AdamW's moments, as whole tensors for any engine."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from launcher import atomic, manifest
from launcher.distributed.control import Control
from launcher.distributed.main_rank import on_main
from launcher.distributed.world import World
from launcher.engines.engine import MOMENTS, Engine, Part
from launcher.migrations.checkpoints import eval_losses_from_metrics
from launcher.runs.folder import RunFolder
from launcher.runs.metrics import read as read_metrics
from launcher.training import checkpoint_files, metrics
from launcher.training.adapter import AdapterFormat
from launcher.training.callbacks import States
from launcher.training.checkpoint_files import RECORD, CheckpointRecord
from launcher.training.leftovers import clear_partials, set_aside
from launcher.training.model import ModelFormat
from launcher.training.verification import Key, Live, Mismatch, reading_back

_PARTS: tuple[Part, ...] = ("weight", *MOMENTS)

Gathered = Iterator[tuple[str, Part, Tensor]]


@dataclass
class TrainState:
    """How far a run is. With the tensors, that is all of its state."""

    step: int = 0
    loss_scale: float = 2.0**16
    """Used in float16 only."""
    eval_losses: dict[int, float] = field(default_factory=dict)
    had_gradient: bool = False
    """Whether any step so far had a gradient other than zero."""
    callback_states: States = field(default_factory=dict)
    """Only rank 0's are kept up to date."""
    stopped_by: str | None = None
    """The callback that made this step the last."""

    @property
    def best_first(self) -> list[int]:
        trained = (step for step in self.eval_losses if step > 0)
        return sorted(trained, key=lambda step: (self.eval_losses[step], step))

    def result_step(self, keep_best: bool) -> int:
        return self.best_first[0] if keep_best and self.best_first else self.step


@dataclass
class Checkpoints:
    run: RunFolder
    contents: AdapterFormat | ModelFormat
    engine: Engine
    keep: int
    world: World
    control: Control
    saved_step: int = 0

    @property
    def adapter_format(self) -> AdapterFormat:
        """For what works with adapters only."""
        assert isinstance(self.contents, AdapterFormat)
        return self.contents

    def folder(self, step: int) -> Path:
        return checkpoint_files.folder_of(self.run, step)

    def resume(self, keep_best: bool = False, has_callbacks: bool = False) -> TrainState:
        """Load the newest intact checkpoint, if any, and cut the metrics back to it."""
        progress = on_main(self.world, lambda: self._find_progress(keep_best, has_callbacks))
        self.saved_step = progress.step
        if progress.step:
            with self.contents.opened(self.folder(progress.step)) as read:

                def source(name: str, part: Part) -> Tensor:
                    self.control.heartbeat()
                    return read(name, part)

                self.engine.restore(source, progress.step)
                live = self._live(_PARTS, 0)
                on_main(self.world, lambda: live.verify(read, self.control.heartbeat))
        return progress

    def save(self, progress: TrainState) -> None:
        """No rank returns before the checkpoint is on disk, and verified to hold what it does."""
        if progress.step == self.saved_step:
            return
        live = self._live(_PARTS, progress.step)
        gathered = self._gathered(live.keys)

        def write() -> None:
            try:
                self._write(progress, self._whole(gathered), live)
            finally:
                deque(gathered, maxlen=0)  # The others hear of an error once all is gathered.

        if not self.world.main:
            deque(gathered, maxlen=0)
        on_main(self.world, write)
        self.saved_step = progress.step

    def amend(self, progress: TrainState) -> None:
        """Add to this step's checkpoint what the callbacks have heard and decided since."""
        write = partial(
            checkpoint_files.amend,
            self.folder(progress.step),
            eval_losses=progress.eval_losses,
            callback_states=progress.callback_states,
            stopped_by=progress.stopped_by,
        )
        on_main(self.world, write)

    def weights(self) -> dict[str, Tensor]:
        """Those of the untrained model, gathered on rank 0 and verified."""
        live = self._live(["weight"], 0)
        whole = {name: tensor for name, _, tensor in self._gathered(live.keys)}
        on_main(
            self.world, lambda: live.verify(lambda name, _: whole[name], self.control.heartbeat)
        )
        return whole

    def intact(self, step: int) -> CheckpointRecord | None:
        """On rank 0. A damaged checkpoint is moved aside, so that its step can be saved again."""
        try:
            return checkpoint_files.checked(
                self.folder(step), step, self.contents.required, self.control.heartbeat
            )
        except ValueError as damage:
            self._set_aside(step, f"it is damaged: {damage}")
            return None

    def had_gradient(self, step: int) -> bool:
        """AdamW's second moment sums the squares of all gradients, and knows nothing of decay."""
        with self.contents.opened(self.folder(step)) as read:
            for name in self.contents.keys:
                self.control.heartbeat()
                if read(name, "exp_avg_sq").any():
                    return True
        return False

    def _live(self, parts: Sequence[Part], steps: int) -> Live:
        keys = [(name, part) for name in self.contents.keys for part in parts]
        return Live.of(self.engine, keys, steps, self.world, self.control.heartbeat)

    def _gathered(self, keys: Sequence[Key]) -> Gathered:
        """One tensor at a time. Every rank must go through all of them; rank 0 gets them."""
        for name, part in keys:
            whole = self.engine.read(name, part)
            if self.world.main:
                yield name, part, whole.detach().to("cpu", copy=True).contiguous()
            self.control.heartbeat()

    def _whole(self, gathered: Gathered) -> Gathered:
        for name, part, tensor in gathered:
            shape = self.contents.shapes[self.contents.keys[name]]
            if (tensor.shape, tensor.dtype) != (shape, torch.float32):
                raise Mismatch(
                    f"{name} was gathered as {tensor.dtype} of shape {tuple(tensor.shape)}, "
                    f"and is float32 of shape {shape}"
                )
            yield name, part, tensor

    def _find_progress(self, keep_best: bool, has_callbacks: bool) -> TrainState:
        clear_partials(self.run.checkpoints)
        record = next(filter(None, map(self.intact, self.run.checkpoint_steps()[::-1])), None)
        progress = TrainState()
        if record:
            losses = record.eval_losses
            if losses is None:
                file = self.run.metrics
                losses = eval_losses_from_metrics(file, read_metrics(file), record.step, keep_best)
            had_gradient = self.had_gradient(record.step)
            progress = TrainState(record.step, record.loss_scale, losses, had_gradient)
            progress.callback_states = record.callback_states
            progress.stopped_by = record.stopped_by
        # The callbacks' saved state knows nothing of an evaluation that came after it.
        progress.eval_losses = metrics.cut_back(
            self.run.metrics, progress.step, progress.eval_losses, only_those=has_callbacks
        )
        return progress

    def _write(self, progress: TrainState, gathered: Gathered, live: Live) -> None:
        atomic.sync(self.run.metrics)  # Or a power cut could leave steps without their line.
        self._set_aside(progress.step, "this run did not write it")
        with atomic.new_folder(self.folder(progress.step)) as folder:
            self.contents.save(folder, gathered)
            record = CheckpointRecord(
                step=progress.step,
                loss_scale=progress.loss_scale,
                sha256=checkpoint_files.checksums(
                    folder, manifest.names(folder), self.control.heartbeat
                ),
                eval_losses=progress.eval_losses,
                callback_states=progress.callback_states,
                stopped_by=progress.stopped_by,
            )
            # After the checksums, so that what they vouch for later is what was verified.
            with reading_back(), self.contents.opened(folder) as read:
                live.verify(read, self.control.heartbeat)
            (folder / RECORD).write_text(record.model_dump_json(), encoding="utf-8")
        self.control.heartbeat()
        saved = [step for step in checkpoint_files.steps(self.run) if step <= progress.step]
        for step in saved[: -self.keep]:
            if step not in progress.best_first[:1]:
                checkpoint_files.delete(self.folder(step))

    def _set_aside(self, step: int, reason: str) -> None:
        folder = self.folder(step)
        set_aside(folder, folder.with_name(f"damaged-{folder.name}"), reason)
