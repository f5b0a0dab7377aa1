"""The `slurm:` section."""

import re
from typing import Any

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator

from launcher.config.fields import Duration, Section, Size


class Resources(Section):
    """What one job asks of Slurm."""

    partition: str | None = None
    """The partition to submit to. By default Slurm chooses it."""
    account: str | None = None
    """The account to charge."""
    qos: str | None = None
    """The quality of service."""
    constraint: str | None = None
    """Node features, as for `sbatch --constraint`."""
    time: Duration | None = None
    """The time limit of one job. A run that needs longer saves a checkpoint and is requeued."""
    gpus_per_node: NonNegativeInt = 0
    """The number of GPUs on each node. A job that asks for GPUs never trains without them."""
    gpu_type: str | None = None
    """The GPUs' type as the cluster names it, such as `a100`."""
    cpus_per_task: PositiveInt | None = None
    """The number of CPUs for each rank."""
    memory: Size | None = None
    """The memory for each node. `0G` asks for all of it. By default it is estimated from the
    plan."""
    setup: list[str] = Field(default_factory=list)
    """Shell lines that run at the start of the job, such as `module load` or `conda activate`. If
    one fails, the job ends."""
    env: dict[str, str | None] = Field(default_factory=dict)
    """Environment variables for the job, taken as text. The job gets all of them, but only those
    that are plain settings are stored in the run folder."""
    env_from: dict[str, str] = Field(default_factory=dict)
    """For each variable that is null in `env`, the config file that has its value. A run records
    this here, so that it need not store the value."""
    sbatch: dict[str, str | int | bool] = Field(default_factory=dict)
    """More sbatch options, such as `{exclude: node7, exclusive: true}`."""
    srun: list[str] = Field(default_factory=list)
    """More srun options, such as `--container-image=...`."""
    python: str | None = None
    """The Python interpreter that srun starts, for example inside a container. The default is the
    one that submits the run."""

    @field_validator("setup", "srun", mode="before", json_schema_input_type=list[str] | str)
    @classmethod
    def _one_entry(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value


class SlurmConfig(Resources):
    """What the training job asks of Slurm. Leave this section out to run on this machine."""

    nodes: PositiveInt = 1
    """The number of nodes to train on."""
    gpu_memory: Size | None = None
    """The memory of one GPU. The plan needs it if `gpu_type` does not imply it."""
    requeue: bool = True
    """Whether the job goes back into the queue after preemption or at its time limit."""
    stop_margin: Duration | None = None
    """How long before the time limit the run stops and saves. The default is 3 minutes, or a
    quarter of a short limit."""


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
