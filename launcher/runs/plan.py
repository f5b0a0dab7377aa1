"""What the checks found out and pinned, stored so that a queued job decides nothing twice."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from launcher.config.task import TaskType


class PinnedModel(BaseModel):
    """A model or adapter whose files are on disk, so that jobs need no network."""

    name: str
    revision: str | None
    """The hub commit; none for a folder of the user's."""
    asked: str | None = None
    """The branch, tag or commit that the config named."""
    path: Path
    fingerprint: str
    """Quick to take, since it only samples large files."""
    stamp: str | None = None
    """Of the sizes and times of those files, if it has any."""
    digest: str | None = None
    """Of all their content. If that is slow to take, the first job does it."""

    def at(self, other: Path | None) -> "PinnedModel":
        """To be looked for there, if it is no longer where it was."""
        is_moved = other and not self.path.exists()
        return self.model_copy(update={"path": other}) if is_moved else self


class PinnedFile(BaseModel):
    """A file of rows on disk, as it was when it was hashed."""

    path: Path
    side: Literal["train", "eval"]
    source: int
    """Which of the config's sources gave it, counting through `train` and then `eval`."""
    weight: float
    columns: dict[str, str]
    fingerprint: str
    size: int
    modified: int
    task: TaskType = "sft"
    """Whose rows it should hold."""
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
    template: str | None = None
    """The text of the user's template file."""
    tokenizer: Path | None = None
    """The folder with the tokenizer, where that is not the model's."""
    commits: dict[str, str] = Field(default_factory=dict)
    """Of hub data sets, by `NAME@REVISION`."""
    notes: list[str] = Field(default_factory=list)
    """How the sources were resolved: hub commits, and the files that are used and left out."""
    left_out: list[str] = Field(default_factory=list)
    """The data files of a folder or hub data set that no source uses."""
    strays: list[str] = Field(default_factory=list)
    """Those of them that are in no split at all, which the user may not expect."""
    doubts: list[str] = Field(default_factory=list)
    """What else in the choice of files may not be meant."""
    rules: int = 1
    """By which its files were chosen: the launcher's first, or (2) those of `datasets`."""


class EngineRequest(BaseModel):
    """The `engine:` section joined with the user's own DeepSpeed or accelerate file."""

    kind: Literal["auto", "deepspeed", "fsdp", "ddp"] = "auto"
    zero_stage: Literal[1, 2, 3] = 3
    offload_parameters: bool = False
    offload_optimizer: bool = False
    reshard_after_forward: bool = True
    shard_within_node: bool = False
    activation_checkpointing: bool | None = None
    deepspeed: dict[str, Any] = Field(default_factory=dict)
    """The tuning that is left of a DeepSpeed JSON. It may hold `"auto"` values."""


class ModelSize(BaseModel):
    """What memory estimates need to know of the model with its adapter."""

    parameters: int
    """Of the base."""
    trainable: int
    largest_layer: int
    layers: int
    hidden: int
    vocabulary: int
    intermediate: int = 0
    """The width of the MLPs that one token passes through in a layer."""
    embedding: int = 0
    """The base's parameters outside its layers."""
    lean: bool = False
    """Whether its MLPs keep two wide tensors for the backward pass, and not four."""


class Layout(BaseModel):
    """The ranks of one attempt."""

    nodes: int
    ranks_per_node: int
    gpus: bool

    @property
    def ranks(self) -> int:
        return self.nodes * self.ranks_per_node


class Choice(BaseModel):
    """How one attempt trains: the request with everything automatic decided."""

    engine: EngineRequest
    """Its kind is never `auto`."""
    token_budget: int
    activation_checkpointing: bool
    recomputed_layers: int | None = None
    """How many of the first layers that applies to, where it is not all."""
    reason: str


class Plan(BaseModel):
    format: Literal[1] = 1
    launcher_version: str
    model: PinnedModel
    init_from: PinnedModel | None = None
    data: PinnedData
    engine: EngineRequest
    size: ModelSize
    layout: Layout | None = None
    """The ranks that it was checked for."""
    longest: int = 0
    """The most tokens that must share a micro-batch, or for large data a guess at that."""
    end_tokens: list[int] = Field(default_factory=list)
    """Those that the base never learnt, whose rows are trained."""
    defaults: int = 1
    """Whose defaults the keys have that the config leaves out: the first release's, or later."""
    warnings: list[str] = Field(default_factory=list)
