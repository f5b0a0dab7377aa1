"""What the functions of `import launcher` return."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict


class PlanSummary(BaseModel):
    """What a run would do. Every key of `check --json` is an attribute, also if not listed here."""

    model_config = ConfigDict(extra="allow", frozen=True, defer_build=True)

    model: dict[str, Any]
    """The base's `name`, `revision` and `path`."""
    parameters: int
    trainable_parameters: int
    exact: bool
    """If false, the counts of examples, tokens and steps are estimated from a sample."""
    examples: int
    eval_examples: int
    tokens: int
    trained_tokens: int
    longest: int
    truncated: int
    dropped: int
    unlabelled: int
    steps: int
    global_batch_size: int
    learning_rate: float
    lora: dict[str, Any] | None
    """A LoRA's `r`, `lora_alpha` and `scale`."""
    nodes: int
    ranks: int
    engine: str
    token_budget: int
    activation_checkpointing: bool
    memory_per_device: dict[str, int]
    """Estimated bytes, by engine."""
    host_memory: int
    example: list[dict[str, Any]]
    """The first example in pieces, each with its `text` and whether it is `trained`."""
    notes: list[str]
    warnings: list[str]


@dataclass(frozen=True)
class MergeResult:
    """A merge that is done or queued. As a path, it stands for the merged model's folder."""

    state: Literal["completed", "pending"]
    output: Path
    summary: str
    """What the command prints."""
    job: str | None = None
    """The Slurm job of a pending merge, whose log is in the folder `logs`."""
    logs: Path | None = None
    skipped: bool = False
    """Whether the same merge had been done before."""
    report: dict[str, Any] = field(default_factory=dict, repr=False)
    """The content of merge_report.json."""
    warnings: list[str] = field(default_factory=list)
    left_behind: list[str] = field(default_factory=list)
    """The files of the base and the adapters that were not copied."""

    def __fspath__(self) -> str:
        return os.fspath(self.output)


@dataclass(frozen=True)
class PredictionResult:
    state: Literal["pending", "completed"]
    output: Path
    rows: int
    cut_off: int = 0
    """How many answers reached their limit."""
    job: str | None = None
    """The Slurm job of a pending one."""
    skipped: bool = False
    """Whether the same output had been written before."""

    def __fspath__(self) -> str:
        return os.fspath(self.output)


@dataclass(frozen=True)
class ExportResult:
    output: Path
    summary: str = field(repr=False)
    skipped: bool
    """Whether the same export had been written before."""
    report: dict[str, Any] = field(repr=False)
    """The content of export.json."""

    def __fspath__(self) -> str:
        return os.fspath(self.output)


@dataclass(frozen=True)
class PushResult:
    folder: Path
    repository: str
    files: list[str]
    private: bool
    commit: str | None = None
    """Its address. A dry run has none."""
