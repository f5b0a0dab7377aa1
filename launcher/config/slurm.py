"""The `slurm:` section."""

from pydantic import Field, NonNegativeInt, PositiveInt

from launcher.config.fields import Duration, Section, Size


class Resources(Section):
    """What one job asks of Slurm."""

    partition: str | None = None
    """Slurm's default partition if left out."""
    account: str | None = None
    """The account to charge."""
    qos: str | None = None
    """The quality of service."""
    constraint: str | None = None
    """Node features, as for `sbatch --constraint`."""
    time: Duration | None = None
    """The time limit of one job. A run that needs longer saves and requeues."""
    gpus_per_node: NonNegativeInt = 0
    """GPUs on each node. A job that asks for GPUs never trains without them."""
    gpu_type: str | None = None
    """The GPUs' type as the cluster names it, such as `a100`."""
    cpus_per_task: PositiveInt | None = None
    """CPUs for each rank."""
    memory: Size | None = None
    """Memory for each node; `0G` is all of it. Estimated from the plan if left out."""
    setup: list[str] = Field(default_factory=list)
    """Shell lines that run first (`module load`, `conda activate`). A failing one ends the job."""
    env: dict[str, str | None] = Field(default_factory=dict)
    """Environment variables, taken as text. Secrets are handed to the job but never stored."""
    sbatch: dict[str, str | int | bool] = Field(default_factory=dict)
    """More sbatch options, such as `{exclude: node7, exclusive: true}`."""
    srun: list[str] = Field(default_factory=list)
    """More srun options, such as `--container-image=...`."""
    python: str | None = None
    """The interpreter that srun starts, if not the submitting one (inside a container, say)."""


class Slurm(Resources):
    """Leave this section out to run on this machine."""

    nodes: PositiveInt = 1
    """Nodes to train on."""
    gpu_memory: Size | None = None
    """One GPU's memory, for the plan, where `gpu_type` does not tell it."""
    requeue: bool = True
    """Whether the job goes back into the queue after preemption or at its time limit."""
    stop_margin: Duration | None = None
    """How long before the time limit training stops to save. 3 minutes, or a quarter of a short limit."""
