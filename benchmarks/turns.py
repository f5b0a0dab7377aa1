"""Trainers as processes that take turns step by step, timed from outside.

All but one are suspended at any moment, so a change in the machine's speed meets them all alike.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import psutil

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAUNCHER = [sys.executable, "-m", "launcher"]
MIB = 1024**2


@dataclass
class Trainer:
    """A command that appends a line with `loss` to `metrics` at the end of each step."""

    command: Sequence[str | Path]
    metrics: Path
    log: Path
    environment: dict[str, str] = field(default_factory=dict)
    seconds: list[float] = field(default_factory=list)
    """Of each turn. The first includes the start."""
    process: psutil.Popen | None = None

    @property
    def pid(self) -> int:
        assert self.process
        return self.process.pid

    def steps(self) -> list[dict[str, Any]]:
        text = self.metrics.read_text() if self.metrics.exists() else ""
        return [line for line in map(json.loads, text.split("\n")[:-1]) if "loss" in line]

    def advance(self, step: int) -> None:
        """Let it run until it has done that step."""
        started = time.perf_counter()
        self.resume()
        self.wait_for(step)
        for process in self._family():
            with suppress(psutil.NoSuchProcess):
                process.suspend()
        self.seconds.append(time.perf_counter() - started)

    def wait_for(self, step: int) -> None:
        assert self.process
        while len(self.steps()) < step:
            if self.process.status() == psutil.STATUS_ZOMBIE and len(self.steps()) < step:
                raise Failed(f"{self.log.read_text()}\nIt ended with {self.process.wait()}.")
            time.sleep(0.03)

    def finish(self) -> int:
        """Let it end, and return the peak resident memory of its largest process."""
        self.resume()
        _, status, usage = os.wait4(self.pid, 0)
        if status:
            raise Failed(self.log.read_text())
        return usage.ru_maxrss * 1024

    def kill(self) -> None:
        for process in self._family():
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def resume(self) -> None:
        if self.process is None:
            with self.log.open("w") as log:
                environment = os.environ | self.environment
                self.process = psutil.Popen(
                    self.command, env=environment, stdout=log, stderr=subprocess.STDOUT
                )
        for process in self._family():
            with suppress(psutil.NoSuchProcess):
                process.resume()

    def _family(self) -> list[psutil.Process]:
        if self.process is None or not self.process.is_running():
            return []
        return [self.process, *self.process.children(recursive=True)]


class Failed(Exception):
    """With the trainer's output."""


def write_config(folder: Path, model: str, data: Path, **train: int) -> Path:
    """LoRA of rank 16 on all linear layers is the default. Rows come in file order."""
    config = {
        "output": "run",
        "model": {"name": model},
        "data": {"train": str(data.absolute()), "shuffle": False, "cache": "cache"},
        "train": {"schedule": "constant", **train},
    }
    (folder / "run.yaml").write_text(json.dumps(config))
    return folder / "run.yaml"


def plan(config: Path, overrides: Iterable[str] = ()) -> dict[str, Any]:
    """What `check --json` says."""
    command = [*LAUNCHER, "check", str(config), *overrides, "--json"]
    checked = subprocess.run(command, capture_output=True, text=True)
    if checked.returncode:
        raise Failed(checked.stdout + checked.stderr)
    return json.loads(checked.stdout)


def launcher(config: Path, output: Path, overrides: Iterable[str] = ()) -> Trainer:
    command = [*LAUNCHER, "submit", config, f"output={output}", *overrides]
    return Trainer(command, output / "metrics.jsonl", output.with_name(f"{output.name}.log"))


def alternate(
    trainers: dict[str, Trainer],
    steps: Iterable[int],
    around: Callable[[str, int], AbstractContextManager[object]] = lambda *_: nullcontext(),
) -> dict[str, int]:
    """Bring each in turn to each of these steps, and then to its end. Gives their peak memory."""
    try:
        for step in steps:
            for name, trainer in trainers.items():
                with around(name, step):
                    trainer.advance(step)
        return {name: trainer.finish() for name, trainer in trainers.items()}
    finally:
        for trainer in trainers.values():
            trainer.kill()


def in_own_process(function: Callable[[Path], Path], folder: Path) -> Path:
    """A child's peak memory starts from its parent's, so this process must stay small."""
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(function, folder).result()


def largest_gap(trainers: Iterable[Trainer]) -> float:
    """Between any two trainers' losses at one step."""
    losses = [[line["loss"] for line in trainer.steps()] for trainer in trainers]
    return float(np.ptp(losses, axis=0).max())


def require_agreement(gap: float, tolerance: float = 1e-4) -> None:
    print(f"largest difference between two losses: {gap:.1e}")
    if not gap <= tolerance:
        sys.exit("The losses disagree, so these trainers did not do the same work.")


def spread(values: Iterable[float], digits: int = 0) -> str:
    """The median, with the least and the most."""
    ordered = sorted(values)
    low, middle, high = (
        f"{value:,.{digits}f}" for value in (ordered[0], statistics.median(ordered), ordered[-1])
    )
    return f"{middle} ({low} to {high})" if len(ordered) > 1 else middle


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |", flush=True)
