"""What stages write about themselves into the run folder."""

import time
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, Field, model_validator

from launcher.migrations import runs as released
from launcher.runs.plan import Topology

Stage = str
"""The name of an entry of the stage table."""
State = Literal["pending", "running", "completed", "failed", "stopped"]
FaultKind = Literal[
    "input",  # the user's mistake
    "error",  # any other exception
    "memory",  # the device's memory ran out
    "communication",  # a collective failed, often as the echo of another rank's fault
    "node",  # hardware, or a node that is away
    "killed",  # a rank died without a word
    "hang",
    "lost",  # the whole job ended without a word
    "stop",  # told to stop: by a signal, the time limit or `cancel`
]


class Reached(BaseModel):
    """How far a rank has come with a micro-batch."""

    tokens: int
    held_before: int | None = None
    """The bytes of torch's tensors on the GPU when it began."""
    layers: int = 0
    """Those that the forward pass has left behind."""
    finished: bool = False
    """Whether the backward pass has come back to the first layer."""


class Fault(BaseModel):
    """Why something ended early."""

    kind: FaultKind
    message: str
    advice: str | None = None
    rank: int | None = None
    node: str | None = None
    log: str | None = None
    reached: Reached | None = None
    """Where the memory ran out, unless that was before the first pass."""
    time: float = Field(default_factory=time.time)

    @property
    def is_divergence(self) -> bool:
        return " is not finite" in self.message

    def __str__(self) -> str:
        where = f"rank {self.rank} on {self.node}: " if self.rank is not None else ""
        return where + self.message


class Attempt(BaseModel):
    """One start of the ranks."""

    number: int
    job: str | None
    layout: Topology
    """Its topology, under the name that `status --json` gives it."""
    nodes: list[str]
    from_step: int
    token_budget: int | None = None
    """Set after the memory ran out, like the four that follow."""
    activation_checkpointing: bool = False
    tiled_mlp: bool = False
    offloaded_layers: int = 0
    engine: str | None = None
    started: float = Field(default_factory=time.time)
    ended: float | None = None
    fault: Fault | None = None

    def node_of(self, rank: int) -> str:
        return self.nodes[rank // self.layout.ranks_per_node]


class StageRecord(BaseModel):
    format: Literal[1] = 1
    state: State = "pending"
    fault: Fault | None = None
    attempts: list[Attempt] = Field(default_factory=list)
    earlier_attempts: int = 0
    """How many attempts belong to earlier submissions, and so use up no retries."""
    log_offset: int = 0
    """How much of the stage's log belongs to earlier submissions."""


class JobMarks(BaseModel):
    """What Slurm showed of a job when the run took it on."""

    name: str
    uid: int
    directory: str
    submitted: int
    restarts: int


class JobOrigin(BaseModel):
    """What tells a submission's jobs from others with the same ids."""

    folder: Path
    inode: int | None = None
    """The folder's. It stays when the folder is renamed, and a copy has another."""
    uid: int
    cluster: str | None = None
    controller: str | None = None
    jobs: dict[str, JobMarks] = Field(default_factory=dict)
    """By id."""
    sweep: Path | None = None
    """The sweep that queued the jobs, if one did. They write to its logs."""
    time: float = Field(default_factory=time.time)


class Submission(BaseModel):
    """Who is responsible for the run's stages."""

    format: Literal[1] = 1
    stages: list[Stage]
    jobs: dict[Stage, str] = Field(default_factory=dict)
    """Stages without a Slurm job run in the process that holds the folder's lock."""
    borrowed: str | None = None
    """The job that is the user's own allocation, if any."""
    shared: bool = False
    """Whether its job has more to do for a sweep, and so is not this run's to cancel."""
    origin: JobOrigin | None = None
    known_stages: list[Stage] = Field(default_factory=lambda: list(released.STAGES))
    """The whole table. Earlier submissions may have left logs and records of any of these."""

    @model_validator(mode="after")
    def _names_known_stages(self) -> Self:
        if not {*self.stages, *self.jobs} <= set(self.known_stages):
            raise ValueError("it names an unknown stage")
        return self


class Heartbeat(BaseModel):
    """A rank's sign of life."""

    pid: int
    phase: Literal["starting", "connecting", "connected"]
    progress: int
    """Rises when the rank gets work done."""
    counter: int
    """Rises unless the process is frozen."""
