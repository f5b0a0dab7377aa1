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
    """More sbatch options, such as `{exclude: node7, exclusive: true}`. `mem: false` asks for no
    memory at all."""
    srun: list[str] = Field(default_factory=list)
    """More srun options, such as `--container-image=...`."""
    python: str | list[str] | None = None
    """The Python interpreter that srun starts: one word, or a list such as `[apptainer, exec, --nv,
    IMAGE, python]`. The default is the one that submits the run."""

    @property
    def python_command(self) -> list[str]:
        words = self.python or sys.executable
        return [words] if isinstance(words, str) else list(words)

    @property
    def needs_gpus(self) -> bool:
        return self.gpus_per_node > 0

    @field_validator("setup", "srun", mode="before", json_schema_input_type=list[str] | str)
    @classmethod
    def _one_entry(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("env")
    @classmethod
    def _names_variables(cls, env: dict[str, str | None]) -> dict[str, str | None]:
        """The names are written into shell scripts."""
        for name in env:
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
                raise ValueError(f"{name!r} is not the name of a variable")
        return env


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
    GPUs, sizes and the constraint. `inline` runs all stages in the train job."""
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


def option_name(key: str) -> str:
    return key.lstrip("-").replace("_", "-")


_SIZES = re.compile(
    "gpu|gres|tres|exclusive|mem|cpu|task|nodelist|switches|constraint"
    "|^(accel-bind|distribution|nodes|nodefile|relative|segment|sockets-per-node|cores-per-socket)$"
    "|^[BCFGNcmnrw]$"
)


def is_size(option: str) -> bool:
    """Whether this option of sbatch or srun gives a job's size, or binds its tasks."""
    return bool(_SIZES.search(option_name(option)))


def without_sizes(srun: list[str]) -> list[str]:
    """Those of srun's options that suit a step of any size, such as a container's."""
    options, _ = split_srun(srun)
    return [one for one in options if not is_size(one.split("=")[0] if one[1] == "-" else one[1])]


_VALUE_ONLY_AFTER_EQUALS = re.compile(
    "--(bcast|compress|exclusive|kill-on-bad-exit|nice|no-kill|oom-kill-step|overlap|propagate"
    "|pty|x11)|-[Kk]"
)


def split_srun(entries: list[str]) -> tuple[list[str], list[str]]:
    """Each option as one word with its value, and the words that are neither.

    srun runs the first word that is no option. A value that is joined to its option cannot be
    taken for that, even if the option turns out to take none.
    """
    options: list[str] = []
    others: list[str] = []
    for entry in entries:
        spaced = re.fullmatch(r"(-[\w-]+) +(.*)", entry)
        for word in spaced.groups() if spaced else [entry]:
            last = options[-1] if options and not others else ""
            if re.match(r"--?\w", word):
                options.append(word)
            elif _VALUE_ONLY_AFTER_EQUALS.fullmatch(last) or word in ("", "--", ":"):
                others.append(word)
            elif re.fullmatch(r"--[\w-]+|-\w", last):
                options[-1] += "=" * last.startswith("--") + word
            else:
                others.append(word)
    return options, others
