"""What an evaluation found."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from launcher.evaluation.paired import ByPrompt, Difference
from launcher.privacy import Readers
from launcher.runs import exhibits, queries
from launcher.runs.folder import RunFolder

Role = Literal["base", "current", "candidate"]

OF_STAGE = "evaluation"
OF_COMMAND = "evaluation-on-request"
"""Kept apart, so that a look at other rows never changes what the gate decides on."""
OF_OTHER_ROWS = "evaluation-on-other-rows"
OF_RESULT = OF_STAGE, OF_COMMAND, OF_OTHER_ROWS


def of_command(run: RunFolder, part: Path | None, other_rows: bool) -> str:
    """That of a checkpoint or a round is kept apart again, as the report shows the result's."""
    if not part:
        return OF_OTHER_ROWS if other_rows else OF_COMMAND
    names = part.relative_to(run.path).parts
    return "-".join(["evaluation-of", *names[names[0] == run.checkpoints.name :]])


class Answer(BaseModel):
    row: str
    prompt: str
    expected: str
    given: str
    right: bool


class Scores(BaseModel):
    """Of one model."""

    metrics: dict[str, float] = Field(default_factory=dict)
    higher_is_better: dict[str, bool] = Field(default_factory=dict)
    by_prompt: dict[str, ByPrompt] = Field(default_factory=dict)
    rows: list[int] = Field(default_factory=list)
    """The content hash of each held-out row."""
    cut: bool = False
    """Whether any of them reached the limit of its length."""
    trained_on: int = 0
    """How many of them the training data has too."""
    seen_by_current: int = 0
    """How many the current model was trained on, which stay since too few others are left."""
    count: int = 0
    """What the summed loss was divided by."""
    answers: list[Answer] = Field(default_factory=list)
    earlier: "Scores | None" = None
    """On the rows that the current model was promoted on, where those are others."""
    earlier_problem: str | None = None
    has_other_rows: bool = False
    """Of those scores: whether any of their rows is not among today's."""


class AnswerSample(BaseModel):
    prompt: str
    expected: str
    answers: dict[Role, str]


class Comparison(BaseModel):
    metrics: dict[Role, dict[str, float]]
    higher_is_better: dict[str, bool] = Field(default_factory=dict)
    """Of the task's own metrics."""
    rows: int
    prompts: int | None = None
    differences: dict[str, Difference] = Field(default_factory=dict)
    """Between the candidate and the current model, or without one the base."""


class Evaluation(Comparison):
    """What `evaluate --json` prints."""

    format: Literal[1] = 1
    models: dict[Role, str]
    answered: int
    trained_on: int = 0
    seen_by_current: int = 0
    earlier: Comparison | None = None
    earlier_still_held_out: bool = False
    """Whether all of those rows are among today's."""
    earlier_problem: str | None = None
    samples: list[AnswerSample]
    gpu_seconds: float
    time: float = Field(default_factory=time.time)
    other_rows: str | None = None
    """The settings of `data` that were not the run's own."""

    @property
    def basis(self) -> str:
        answered = f", of which {self.answered:,} were answered" * bool(self.answered)
        return f"On {self.rows:,} held-out rows{answered}."

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for own in self.metrics.values() for name in own))


def write(run: RunFolder, name: str, evaluation: Evaluation, data: list[Path]) -> None:
    """Its samples quote that data."""
    run.write(name, evaluation, Readers.of(data if evaluation.samples else [], run.state / name))


def read(run: RunFolder, name: str) -> Evaluation | None:
    with suppress(PermissionError):
        return run.read(name, Evaluation)
    return None


def newest(run: RunFolder) -> Evaluation | None:
    stored = (read(run, name) for name in (OF_STAGE, OF_COMMAND))
    return max(filter(None, stored), key=lambda evaluation: evaluation.time, default=None)


def quoted_files(run: RunFolder) -> list[Path]:
    """The records with samples of the data."""
    stored = {run.record_file(name): read(run, name) for name in OF_RESULT}
    quoting = [path for path, evaluation in stored.items() if evaluation and evaluation.samples]
    return quoting + [run.record_file(one.RECORD) for one in (queries, exhibits) if one.read(run)]
