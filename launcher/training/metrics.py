"""metrics.jsonl: one line for each step, and one for each evaluation."""

import json
from dataclasses import dataclass
from pathlib import Path

from launcher import atomic
from launcher.training.main_rank import room_needed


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


def cut_back(path: Path, step: int) -> dict[int, float]:
    """Drop what a resumed run will write again, and return the evaluation losses that remain."""
    kept = []
    for text in path.read_bytes().splitlines() if path.exists() else []:
        try:
            line = json.loads(text)
        except ValueError:  # Its writer was killed.
            continue
        if line["step"] <= step:
            kept.append(line)
    atomic.write_text(path, "".join(json.dumps(line) + "\n" for line in kept))
    return {line["step"]: line["eval_loss"] for line in kept if "eval_loss" in line}
