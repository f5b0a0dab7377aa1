"""What an evaluation found."""

import time
from typing import Literal

from pydantic import BaseModel, Field

from launcher.runs.folder import RunFolder

Role = Literal["base", "current", "candidate"]

OF_STAGE = "evaluation"
OF_COMMAND = "evaluation-on-request"
"""Kept apart, so that a look at other rows never changes what the gate decides on."""


class Answer(BaseModel):
    row: str
    prompt: str
    expected: str
    given: str
    right: bool


class Scores(BaseModel):
    """Of one model."""

    metrics: dict[str, float] = Field(default_factory=dict)
    rows: list[int] = Field(default_factory=list)
    """The content hash of each held-out row."""
    cut: bool = False
    """Whether any of them reached `data.max_length`."""
    count: int = 0
    """What the summed loss was divided by."""
    answers: list[Answer] = Field(default_factory=list)


class Sample(BaseModel):
    prompt: str
    expected: str
    answers: dict[Role, str]


class Evaluation(BaseModel):
    """What `evaluate --json` prints."""

    format: Literal[1] = 1
    models: dict[Role, str]
    metrics: dict[Role, dict[str, float]]
    rows: int
    answered: int
    samples: list[Sample]
    gpu_seconds: float
    time: float = Field(default_factory=time.time)

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for own in self.metrics.values() for name in own))


def newest(run: RunFolder) -> Evaluation | None:
    stored = (run.read(name, Evaluation) for name in (OF_STAGE, OF_COMMAND))
    return max(filter(None, stored), key=lambda evaluation: evaluation.time, default=None)
