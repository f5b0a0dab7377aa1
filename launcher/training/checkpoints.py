"""Checkpoints: the trained weights and AdamW's moments, as whole tensors for any engine."""

import hashlib
import json
import shutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import BaseModel
from torch import Tensor

from launcher import atomic
from launcher.engines.engine import MOMENTS, Engine, Part
from launcher.errors import RunError
from launcher.runs.folder import RunFolder
from launcher.training import metrics
from launcher.training.adapter import AdapterLayout
from launcher.training.control import Control
from launcher.training.main_rank import on_main, warn
from launcher.training.model import ModelLayout
from launcher.training.world import World

FORMAT = 1
MANIFEST = "checkpoint.json"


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
    contents: AdapterLayout | ModelLayout
    engine: Engine
    keep: int
    world: World
    control: Control
    saved_step: int = 0

    @property
    def layout(self) -> AdapterLayout:
        """For what works with adapters only."""
        assert isinstance(self.contents, AdapterLayout)
        return self.contents

    def folder(self, step: int) -> Path:
        return self.run.checkpoints / f"step-{step}"

    def resume(self) -> Progress:
        """Load the newest intact checkpoint, if any, and cut the metrics back to it."""
        progress = on_main(self.world, self._find_progress)
        self.saved_step = progress.step
        if progress.step:
            with self.contents.opened(self.folder(progress.step)) as read:

                def source(name: str, part: Part) -> Tensor:
                    self.control.beat()
                    return read(name, part)

                self.engine.restore(source, progress.step)
        return progress

    def save(self, progress: Progress) -> None:
        """No rank returns before the checkpoint is on disk."""
        if progress.step == self.saved_step:
            return
        gathered = self._gathered()

        def write() -> None:
            try:
                self._write(progress, gathered)
            finally:
                deque(gathered, maxlen=0)  # The others hear of an error once all is gathered.

        if not self.world.main:
            deque(gathered, maxlen=0)
        on_main(self.world, write)
        self.saved_step = progress.step

    def first_intact(self, steps: list[int]) -> Manifest | None:
        """On rank 0. A damaged checkpoint is moved aside, so that its step can be saved again."""
        for step in steps:
            folder = self.folder(step)
            try:
                return _checked(folder, step, self.contents.required, self.control.beat)
            except (FileNotFoundError, ValueError) as damage:
                warn(self.world, f"skipping the damaged checkpoint {folder}: {damage}")
                if folder.exists():
                    aside = folder.with_name(f"damaged-{folder.name}")
                    shutil.rmtree(aside, ignore_errors=True)
                    folder.rename(aside)
        return None

    def _gathered(self) -> Iterator[tuple[str, Part, Tensor]]:
        """One tensor at a time. Every rank must go through all of them; rank 0 gets them."""
        for name in self.contents.keys:
            for part in ("weight", *MOMENTS):
                whole = self.engine.read(name, part)
                if self.world.main:
                    yield name, part, whole.detach().to("cpu", copy=True).contiguous()
            self.control.beat()

    def _find_progress(self) -> Progress:
        for leftover in self.run.checkpoints.glob(atomic.PARTIAL):
            shutil.rmtree(leftover)
        manifest = self.first_intact(self.run.checkpoint_steps()[::-1])
        progress = Progress(manifest.step, manifest.loss_scale) if manifest else Progress()
        progress.eval_losses = metrics.cut_back(self.run.metrics, progress.step)
        return progress

    def _write(self, progress: Progress, gathered: Iterator[tuple[str, Part, Tensor]]) -> None:
        atomic.sync(self.run.metrics)  # Or a power cut could leave steps without their line.
        with atomic.new_folder(self.folder(progress.step)) as folder:
            self.contents.save(folder, gathered)
            names = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
            manifest = Manifest(
                step=progress.step,
                loss_scale=progress.loss_scale,
                sha256=_checksums(folder, names, self.control.beat),
            )
            (folder / MANIFEST).write_text(manifest.model_dump_json(), encoding="utf-8")
        self.control.beat()
        for step in self.run.checkpoint_steps()[: -self.keep]:
            if step not in progress.best_first[:1]:
                # Renamed first, so that a kill leaves no half of a checkpoint.
                shutil.rmtree(self.folder(step).rename(atomic.partial_path(self.folder(step))))


def _checked(
    folder: Path, step: int, required: Iterable[str], beat: Callable[[], None]
) -> Manifest:
    try:
        stored = json.loads((folder / MANIFEST).read_bytes())
        if stored["format"] > FORMAT:
            raise RunError(f"{folder} was written by a newer launcher. Continue the run with that.")
        manifest = Manifest.model_validate(stored)
    except (KeyError, TypeError, ValueError):
        raise ValueError(f"{MANIFEST} is unreadable") from None
    if manifest.step != step:
        raise ValueError(f"it holds step {manifest.step}")
    for name, checksum in _checksums(folder, {*required, *manifest.sha256}, beat).items():
        if checksum != manifest.sha256.get(name):
            raise ValueError(f"{name} does not match its checksum")
    return manifest


def _checksums(folder: Path, names: Iterable[str], beat: Callable[[], None]) -> dict[str, str]:
    def checksum(name: str) -> tuple[str, str]:
        with (folder / name).open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        beat()
        return name, digest

    with ThreadPoolExecutor(4) as pool:
        return dict(pool.map(checksum, sorted(names)))
