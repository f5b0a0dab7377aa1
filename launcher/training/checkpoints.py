"""Checkpoints: a PEFT folder with AdamW's moments, as whole tensors that any engine can load."""

import hashlib
import json
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import torch
from pydantic import BaseModel
from safetensors import safe_open
from torch import Tensor

from launcher import atomic
from launcher.engines.engine import MOMENTS, Engine, Part
from launcher.errors import RunError
from launcher.runs.folder import RunFolder
from launcher.training import metrics
from launcher.training.adapter import CONFIG, WEIGHTS, AdapterLayout, save_tensors
from launcher.training.control import Control
from launcher.training.main_rank import on_main, warn
from launcher.training.world import World

FORMAT = 1
MANIFEST = "checkpoint.json"
OPTIMIZER = "optimizer.safetensors"
FILES = (CONFIG, WEIGHTS, OPTIMIZER)


class Manifest(BaseModel):
    format: int = FORMAT
    step: int
    loss_scale: float
    sha256: dict[str, str]


@dataclass
class Progress:
    """How far a run is. With the tensors, that is all of its state."""

    step: int = 0
    loss_scale: float = 2.0**16
    """Used in float16 only."""
    eval_losses: dict[int, float] = field(default_factory=dict)

    @property
    def best_first(self) -> list[int]:
        trained = (step for step in self.eval_losses if step > 0)
        return sorted(trained, key=lambda step: (self.eval_losses[step], step))


@dataclass
class Checkpoints:
    run: RunFolder
    layout: AdapterLayout
    engine: Engine
    keep: int
    world: World
    control: Control
    saved_step: int = 0

    def folder(self, step: int) -> Path:
        return self.run.checkpoints / f"step-{step}"

    def resume(self) -> Progress:
        """Load the newest intact checkpoint, if any, and cut the metrics back to it."""
        progress = on_main(self.world, self._find_progress)
        self.saved_step = progress.step
        if progress.step:
            folder, keys = self.folder(progress.step), self.layout.keys
            with (
                safe_open(folder / WEIGHTS, "pt") as weights,
                safe_open(folder / OPTIMIZER, "pt") as moments,
            ):

                def source(name: str, part: Part) -> Tensor:
                    self.control.beat()
                    if part == "weight":
                        return weights.get_tensor(keys[name])
                    return moments.get_tensor(keys[name])[MOMENTS.index(part)]

                self.engine.restore(source, progress.step)
        return progress

    def save(self, progress: Progress) -> None:
        """No rank returns before the checkpoint is on disk."""
        if progress.step == self.saved_step:
            return
        weights, moments = {}, {}
        for name, key in self.layout.keys.items():
            parts = [self._gather(name, part) for part in ("weight", *MOMENTS)]
            if self.world.main:
                weights[name], moments[key] = parts[0], torch.stack(parts[1:])
            self.control.beat()
        on_main(self.world, lambda: self._write(progress, weights, moments))
        self.saved_step = progress.step

    def first_intact(self, steps: list[int]) -> Manifest | None:
        """On rank 0. A damaged checkpoint is moved aside, so that its step can be saved again."""
        for step in steps:
            folder = self.folder(step)
            try:
                return _checked(folder, step)
            except (FileNotFoundError, ValueError) as damage:
                warn(self.world, f"skipping the damaged checkpoint {folder}: {damage}")
                if folder.exists():
                    aside = folder.with_name(f"damaged-{folder.name}")
                    shutil.rmtree(aside, ignore_errors=True)
                    folder.rename(aside)
        return None

    def _gather(self, name: str, part: Part) -> Tensor:
        whole = self.engine.read(name, part)
        return whole.detach().to("cpu", copy=True).contiguous() if self.world.main else whole

    def _find_progress(self) -> Progress:
        for leftover in self.run.checkpoints.glob(atomic.PARTIAL):
            shutil.rmtree(leftover)
        manifest = self.first_intact(self.run.checkpoint_steps()[::-1])
        progress = Progress(manifest.step, manifest.loss_scale) if manifest else Progress()
        progress.eval_losses = metrics.cut_back(self.run.metrics, progress.step)
        return progress

    def _write(
        self, progress: Progress, weights: dict[str, Tensor], moments: dict[str, Tensor]
    ) -> None:
        atomic.sync(self.run.metrics)  # Or a power cut could leave steps without their line.
        with atomic.new_folder(self.folder(progress.step)) as folder:
            self.layout.write(folder, weights)
            save_tensors(moments, folder / OPTIMIZER)
            manifest = Manifest(
                step=progress.step,
                loss_scale=progress.loss_scale,
                sha256={name: _sha256(folder / name) for name in FILES},
            )
            (folder / MANIFEST).write_text(manifest.model_dump_json(), encoding="utf-8")
        self.control.beat()
        for step in self.run.checkpoint_steps()[: -self.keep]:
            if step not in progress.best_first[:1]:
                # Renamed first, so that a kill leaves no half of a checkpoint.
                shutil.rmtree(self.folder(step).rename(atomic.partial_path(self.folder(step))))


def _checked(folder: Path, step: int) -> Manifest:
    try:
        stored = json.loads((folder / MANIFEST).read_bytes())
        if stored["format"] > FORMAT:
            raise RunError(f"{folder} was written by a newer launcher. Continue the run with that.")
        manifest = Manifest.model_validate(stored)
    except (KeyError, TypeError, ValueError):
        raise ValueError(f"{MANIFEST} is unreadable") from None
    if manifest.step != step:
        raise ValueError(f"it holds step {manifest.step}")
    for name in FILES:
        if _sha256(folder / name) != manifest.sha256.get(name):
            raise ValueError(f"{name} does not match its checksum")
    return manifest


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
