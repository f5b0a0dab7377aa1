"""metrics.jsonl: one line for each step, and one for each evaluation."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher import atomic
from launcher.distributed.main_rank import room_needed
from launcher.runs.metrics import read


@dataclass(frozen=True)
class Metrics:
    path: Path
    steps: int
    writes: bool
    """Only one rank does."""

    def step(
        self, step: int, loss: float, norm: float, rate: float, tokens: int, seconds: float
    ) -> None:
        self._report(
            f"loss {loss:.4f}  {tokens / seconds:.0f} tokens/s",
            step=step,
            loss=loss,
            grad_norm=norm,
            learning_rate=rate,
            tokens=tokens,
            seconds=seconds,
        )

    def evaluation(self, step: int, loss: float, **others: float) -> None:
        named = {f"eval_{name}": value for name, value in {"loss": loss, **others}.items()}
        summary = "  ".join(f"{name} {value:.4f}" for name, value in named.items())
        self._report(summary, step=step, **named)

    def _report(self, summary: str, **line: float) -> None:
        if self.writes:
            with room_needed(), self.path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(line) + "\n")
            print(f"step {line['step']}/{self.steps}  {summary}", flush=True)


def parsed(text: bytes) -> dict[str, Any] | None:
    """Nothing for a line that a killed writer left unfinished, or that was damaged since."""
    try:
        line: dict[str, Any] = json.loads(text)
        return line if isinstance(line["step"], int) else None
    except (ValueError, TypeError, KeyError):
        return None


def cut_back(path: Path, step: int, eval_losses: dict[int, float]) -> dict[int, float]:
    """Drop what a resumed run will write again, and return the evaluation losses that remain.

    `eval_losses` are the checkpoint's. Their lines are put back where the file has lost them.
    """
    kept = [line for line in read(path) if line["step"] <= step]
    if (lost := step - sum("loss" in line for line in kept)) > 0:
        print(f"warning: {path} has lost {lost} of its steps; training goes on", flush=True)
    found = {line["step"]: line["eval_loss"] for line in kept if "eval_loss" in line}
    kept += [{"step": n, "eval_loss": loss} for n, loss in eval_losses.items() if n not in found]
    kept.sort(key=lambda line: line["step"])
    atomic.write_text(path, "".join(json.dumps(line) + "\n" for line in kept))
    return found | eval_losses
