"""What the checks found out and pinned, stored so that a queued job decides nothing twice."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, model_validator

from launcher.artifacts.pinned import PinnedModel
from launcher.config.engine_request import EngineRequest
from launcher.config.task_types import DEFAULT
from launcher.migrations import renamed
from launcher.runs.batching import Batching
from launcher.runs.size import ModelSize
from launcher.runs.targets import Targets


class PinnedFile(BaseModel):
    """A file of rows on disk, as it was when it was hashed."""

    path: Path
    side: Literal["train", "eval", "corpus"]
    """Its split. The name is part of `check --json`, and of the token cache's key."""
    source: int
    """Which of the config's sources gave it, counting through `train`, `eval` and `corpus`."""
    weight: float
    columns: dict[str, str]
    fingerprint: str
    size: int
    modified: int
    task: str = DEFAULT
    """Whose rows it should hold."""
    transformed: bool = False
    """Whether they pass through `data.transform`, and so may have any shape."""
    rows: tuple[int, int] | None = None
    """Where a split is a slice: the first of its rows to use and the one past the last, from 0."""
    share: float = 1
    """About how much of the file those rows are."""

    @property
    def used(self) -> int:
        """About how many of its bytes are read."""
        return round(self.size * self.share)


class PinnedData(BaseModel):
    """The content that a run was checked with, and where its tokenized form is or will be."""

    fingerprints: dict[str, str]
    """By source file, in order: `train:PATH` or `eval:PATH` to a hash of its content."""
    cache: Path
    files: list[PinnedFile] = Field(default_factory=list)
    corpus: list[PinnedFile] = Field(default_factory=list)
    template: str | None = None
    """The text of the user's template file."""
    tokenizer: Path | None = None
    """The folder with the tokenizer, where that is not the model's."""
    commits: dict[str, str] = Field(default_factory=dict)
    """Of hub datasets, by `NAME@REVISION`."""
    notes: list[str] = Field(default_factory=list)
    """How the sources were resolved: hub commits, and the files that are used and left out."""
    left_out: list[str] = Field(default_factory=list)
    """The data files of a folder or hub dataset that no source uses."""
    strays: list[str] = Field(default_factory=list)
    """Those of them that are in no split at all, which the user may not expect."""
    warnings: list[str] = Field(default_factory=list)
    """About what else in the choice of files may not be meant."""
    rules: int = 1
    """By which its files were chosen: the launcher's first, or (2) those of `datasets`."""

    @property
    def inputs(self) -> list[PinnedFile]:
        return self.files + self.corpus


class Topology(BaseModel):
    """The ranks of one attempt."""

    nodes: int
    ranks_per_node: int
    gpus: bool

    @property
    def ranks(self) -> int:
        return self.nodes * self.ranks_per_node


class Strategy(BaseModel):
    """How one attempt trains: the request with everything automatic decided."""

    engine: EngineRequest
    """Its kind is never `auto`."""
    token_budget: int
    activation_checkpointing: bool
    recomputed_layers: int | None = None
    """How many of the first layers that applies to, where it is not all."""
    tiled_mlp: bool = False
    offloaded_layers: int = 0
    """How many of the first layers keep their inputs in host memory. They are checkpointed."""
    reason: str


class Plan(BaseModel):
    format: Literal[2] = 2
    launcher_version: str
    model: PinnedModel
    init_from: PinnedModel | None = None
    other_models: dict[str, PinnedModel] = Field(default_factory=dict)
    """Those that the task names, by key."""
    data: PinnedData
    engine: EngineRequest
    size: ModelSize
    targets: Targets | None = None
    """None if all weights are trained."""
    batching: Batching | None = None
    """As a shrunken copy of the model showed it, if one ran."""
    topology: Topology | None = None
    """The ranks that it was checked for."""
    longest: int = 0
    """The most tokens that must share a micro-batch, or for large data a guess at that."""
    end_tokens: list[int] = Field(default_factory=list)
    """Those that the base never learnt, whose rows are trained."""
    defaults: int = 1
    """Whose defaults the keys have that the config leaves out: the first release's, or later."""
    warnings: list[str] = Field(default_factory=list)

    @property
    def inputs(self) -> list[PinnedModel | PinnedFile]:
        models = self.model, self.init_from, *self.other_models.values()
        return [*filter(None, models), *self.data.inputs]

    @model_validator(mode="before")
    @classmethod
    def _migrated(cls, stored: Any) -> Any:
        return renamed.plan(stored)
