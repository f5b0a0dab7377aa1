"""The `slurm:` section."""

import re
from typing import Any

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator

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
    """Environment variables, taken as text. The job gets all; only plain settings are stored."""
    env_from: dict[str, str] = Field(default_factory=dict)
    """For a variable that is null in `env`, a config file that has its value. Runs note it here."""
    sbatch: dict[str, str | int | bool] = Field(default_factory=dict)
    """More sbatch options, such as `{exclude: node7, exclusive: true}`."""
    srun: list[str] = Field(default_factory=list)
    """More srun options, such as `--container-image=...`."""
    python: str | None = None
    """The interpreter that srun starts, if not the submitting one (inside a container, say)."""

    @field_validator("setup", "srun", mode="before", json_schema_input_type=list[str] | str)
    @classmethod
    def _one_entry(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value


class SlurmConfig(Resources):
    """Leave this section out to run on this machine."""

    nodes: PositiveInt = 1
    """Nodes to train on."""
    gpu_memory: Size | None = None
    """One GPU's memory, for the plan, where `gpu_type` does not tell it."""
    requeue: bool = True
    """Whether the job goes back into the queue after preemption or at its time limit."""
    stop_margin: Duration | None = None
    """How long before the time limit to stop and save: 3 minutes, or a quarter of a short limit."""


def side_job(slurm: Resources | None, own: Resources | None) -> Resources:
    """The resources of a job that does not train: the site's settings, but not training's size."""
    site = slurm or Resources()
    own = own or Resources()
    sizes = re.compile("gpu|gres|tres|exclusive|mem|cpu|task|nodelist|switches|constraint")
    inherited = {
        **site.model_dump(include={"partition", "account", "qos", "setup", "srun", "python"}),
        "time": site.time and min(site.time, 4 * 3600),
    }
    chosen = {key: getattr(own, key) for key in own.model_fields_set}
    sbatch = {key: value for key, value in site.sbatch.items() if not sizes.search(key)}
    joined = {"env": site.env | own.env, "sbatch": sbatch | own.sbatch}
    return Resources().model_copy(update=inherited | chosen | joined)
