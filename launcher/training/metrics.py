"""One line for each step and one for each evaluation, in metrics.jsonl and in the log."""

import json
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher import atomic, events
from launcher.distributed.main_rank import room_needed
from launcher.distributed.world import World
from launcher.events import Evaluated, Event, Listener, Step
from launcher.runs.metrics import in_words, read


@dataclass(frozen=True)
class MetricsFile:
    path: Path

    def __call__(self, event: Event) -> None:
        if isinstance(event, Step | Evaluated):
            with room_needed(), self.path.open("a", encoding="utf-8") as file:
                file.write(json.dumps({"step": event.step, **event.metrics}) + "\n")


@dataclass(frozen=True)
class MetricsPrinter:
    steps: int
    label: str = ""

    def __call__(self, event: Event) -> None:
        if isinstance(event, Step):
            figures = [] if event.epoch is None else [f"epoch {event.epoch:.2f}"]
            figures += [f"loss {event.loss:.4f}", f"rate {event.learning_rate:.3g}"]
            figures += [f"{name} {value:.4f}" for name, value in [*event.task_metrics.items()][:1]]
            figures += [f"grad norm {event.grad_norm:.3g}"]
            figures += [f"{event.tokens_per_second:.0f} tokens/s"]
            figures += [] if event.mfu is None else [f"MFU {event.mfu:.0%}"]
        elif isinstance(event, Evaluated):
            figures = [f"{name} {in_words(name, value)}" for name, value in event.metrics.items()]
        else:
            return
        parts = [time.strftime("%F %T"), f"step {event.step}/{self.steps}", *figures, self.label]
        print("  ".join(filter(None, parts)), flush=True)


def writers(world: World, path: Path, steps: int, label: str = "") -> list[Listener]:
    """Only rank 0 writes."""
    return [MetricsFile(path), MetricsPrinter(steps, label)] if world.main else []


def parsed(text: bytes) -> dict[str, Any] | None:
    """Nothing for a line that a killed writer left unfinished, or that was damaged since."""
    try:
        line: dict[str, Any] = json.loads(text)
        return line if isinstance(line["step"], int) else None
    except (ValueError, TypeError, KeyError):
        return None


def cut_back(
    path: Path, step: int, eval_losses: dict[int, float], only_those: bool = False
) -> dict[int, float]:
    """Drop what a resumed run will write again, and return the evaluation losses that remain.

    `eval_losses` are the checkpoint's. Their lines are put back where the file has lost them.
    With `only_those`, any other evaluation is dropped, so that it is done again.
    """
    kept = [line for line in read(path) if line["step"] <= step]
    if only_those:
        kept = [line for line in kept if "eval_loss" not in line or line["step"] in eval_losses]
    if (lost := step - sum("loss" in line for line in kept)) > 0:
        events.warn(f"{path} has lost {lost} of its steps; training goes on")
    found = {line["step"]: line["eval_loss"] for line in kept if "eval_loss" in line}
    kept += [{"step": n, "eval_loss": loss} for n, loss in eval_losses.items() if n not in found]
    kept.sort(key=lambda line: line["step"])
    atomic.write_text(path, "".join(json.dumps(line) + "\n" for line in kept))
    return found | eval_losses
