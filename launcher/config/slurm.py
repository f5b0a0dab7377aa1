"""The `slurm:` section."""

import re
import sys
from typing import Any, Literal

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveInt,
    SerializerFunctionWrapHandler,
    field_serializer,
    field_validator,
)

from launcher.config.fields import Duration, Section, Size


class Resources(Section):
    """What one job asks of Slurm."""

    cluster: str | None = None
    """The cluster to submit to, as for `sbatch -M`, where several share the login nodes."""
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
    gpu_request: Literal["gres", "gpus-per-node", "none"] = "gres"
    """The sbatch option that asks for the GPUs. `none` is for clusters that hand out whole nodes
    and do not count their GPUs."""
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
    python: str | list[str] | None = None
    """The Python interpreter that srun starts: one word, or a list such as `[apptainer, exec, --nv,
    IMAGE, python]`. The default is the one that submits the run."""

    @property
    def python_command(self) -> list[str]:
        words = self.python or sys.executable
        return [words] if isinstance(words, str) else list(words)

    @field_validator("setup", "srun", mode="before", json_schema_input_type=list[str] | str)
    @classmethod
    def _one_entry(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value


class ScrontabConfig(Section):
    """What the entry of `schedule --scrontab` asks of Slurm. It only checks and submits."""

    partition: str | None = None
    """The entry's partition. Like `account`, `qos` and `constraint`, it is by default that of
    the side jobs."""
    account: str | None = None
    """The account to charge."""
    qos: str | None = None
    """The quality of service."""
    constraint: str | None = None
    """Node features."""
    time: Duration = 3600
    """The time limit of one call of `retrain`."""
    memory: Size | None = 4 * 2**30
    """The entry's memory. `null` leaves it to the cluster."""
    sbatch: dict[str, str | int | bool] = Field(default_factory=dict)
    """More sbatch options for the entry."""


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
    interface: str | None = None
    """The network interface on which the ranks find each other and exchange data, such as `ib0`."""
    side_jobs: Resources | Literal["inline"] | None = None
    """The resources of all jobs but training. What is left out is taken from `slurm:`, except for
    GPUs and sizes. `inline` runs all stages in the train job."""
    scrontab: ScrontabConfig | None = None

    @property
    def side_resources(self) -> Resources | None:
        return self.side_jobs if isinstance(self.side_jobs, Resources) else None

    @field_serializer("side_jobs", "scrontab", mode="wrap")
    def _as_written(self, value: Any, dump: SerializerFunctionWrapHandler) -> Any:
        """What is left out of these is inherited, so it must stay left out."""
        dumped = dump(value)
        if not isinstance(value, Section):
            return dumped
        return {key: item for key, item in dumped.items() if key in value.model_fields_set}


_OF_THE_SITE = {"cluster", "partition", "account", "qos", "gpu_request", "setup", "python"}
_OF_TRAINING = re.compile(
    "gpu|gres|tres|exclusive|mem|cpu|task|nodelist|switches|constraint"
    "|^(accel-bind|distribution|nodes|nodefile|relative|segment|sockets-per-node|cores-per-socket)$"
    "|^[BcGmnNrwCF]$"
)
"""Options of sbatch and srun that give a job's size, or bind its tasks."""


def side_job(slurm: Resources | None, *own: Resources | None) -> Resources:
    """The resources of a job that does not train: the site's settings, but not training's size.

    `slurm.side_jobs` is laid over these, and then each of `own`. Only the keys that one of those
    names count as set in the result.
    """
    site = slurm or Resources()
    values = site.model_dump(include=_OF_THE_SITE) | {
        "time": site.time and min(site.time, 4 * 3600),
        "env": site.env,
        "sbatch": {k: v for k, v in site.sbatch.items() if not _OF_TRAINING.search(option_name(k))},
        "srun": without_sizes(site.srun),
    }
    named: set[str] = set()
    shared = site.side_resources if isinstance(site, SlurmConfig) else None
    for layer in filter(None, (shared, *own)):
        joined = {key: values[key] | getattr(layer, key) for key in ("env", "sbatch")}
        values |= {key: getattr(layer, key) for key in layer.model_fields_set} | joined
        named |= layer.model_fields_set
    return Resources.model_construct(named, **values)


def option_name(key: str) -> str:
    return key.lstrip("-").replace("_", "-")


def without_sizes(srun: list[str]) -> list[str]:
    """Those of srun's options that suit a step of any size, such as a container's."""
    kept, keep = [], True
    for entry in srun:
        if option := re.match(r"--([\w-]+)|-(\w)", entry):  # Any other entry is a value.
            keep = not _OF_TRAINING.search(option[1] or option[2])
        if keep:
            kept.append(entry)
    return kept
