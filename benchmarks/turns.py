"""Trainers as processes that take turns step by step, timed from outside.

All but one are suspended at any moment, so a change in the machine's speed meets them all alike.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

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

    def steps(self) -> list[dict[str, Any]]:
        text = self.metrics.read_text() if self.metrics.exists() else ""
        return [line for line in map(json.loads, text.split("\n")[:-1]) if "loss" in line]

    def advance(self, step: int) -> None:
        """Let it run until it has done that step."""
        started = time.perf_counter()
        self._resume()
        assert self.process
        while len(self.steps()) < step:
            if self.process.status() == psutil.STATUS_ZOMBIE and len(self.steps()) < step:
                raise Failed(self.log.read_text())
            time.sleep(0.01)
        for process in self._family():
            with suppress(psutil.NoSuchProcess):
                process.suspend()
        self.seconds.append(time.perf_counter() - started)

    def finish(self) -> int:
        """Let it end, and return the peak resident memory of its largest process."""
        self._resume()
        assert self.process
        _, status, usage = os.wait4(self.process.pid, 0)
        if status:
            raise Failed(self.log.read_text())
        return usage.ru_maxrss * 1024

    def kill(self) -> None:
        for process in self._family():
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def _resume(self) -> None:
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


def largest_gap(losses: Iterable[Sequence[float]]) -> float:
    """Between any two trainers' losses at one step."""
    return max(max(step) - min(step) for step in zip(*losses, strict=True))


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
