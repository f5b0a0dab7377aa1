"""What a task shows of its model besides figures: a confusion matrix, or sample answers."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from launcher.privacy import Readers
from launcher.runs.folder import RunFolder

RECORD = "exhibits"
_MOST_STEPS = 64


class ScoredAnswer(BaseModel):
    prompt: str
    answer: str
    reward: float | None


class Exhibit(BaseModel):
    confusion: dict[str, dict[str, int]] = {}
    """By the true label: how often each label was given, or for several labels what came of it."""
    answers: list[ScoredAnswer] = []


class Exhibits(BaseModel):
    format: Literal[1] = 1
    by_step: dict[int, Exhibit] = {}

    def spread(self, count: int, last: int) -> dict[int, Exhibit]:
        """At most so many up to step `last`, with the first and the newest."""
        steps = sorted(step for step in self.by_step if step <= last)
        places = {round(n * (len(steps) - 1) / (count - 1)) for n in range(count * bool(steps))}
        return {steps[place]: self.by_step[steps[place]] for place in sorted(places)}


@dataclass(frozen=True)
class ExhibitRecorder:
    run: RunFolder
    data: list[Path]
    """What the exhibits quote."""

    def __call__(self, step: int, exhibit: Exhibit) -> None:
        record = read(self.run) or Exhibits()
        # Old answers may go. The matrix of whichever step becomes the result must stay.
        most = _MOST_STEPS if exhibit.answers else len(record.by_step) + 2
        is_full = len(record.by_step) >= most
        record.by_step = record.spread(most // 2 if is_full else most, step - 1) | {step: exhibit}
        self.run.write(RECORD, record, Readers.of(self.data, self.run.state / RECORD))


def read(run: RunFolder) -> Exhibits | None:
    with suppress(PermissionError):
        return run.read(RECORD, Exhibits)
    return None
