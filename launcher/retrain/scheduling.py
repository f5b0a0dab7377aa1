"""The command with which cron calls `retrain`, and the environment that it must bring along."""

import math
import os
import re
import shutil
import sys
from pathlib import Path

from launcher import secrets
from launcher.config import side_jobs
from launcher.config.layers import parse_override
from launcher.config.loading import load
from launcher.config.locations import variables_used
from launcher.config.schema import Config
from launcher.config.slurm import ScrontabConfig, option_name
from launcher.config.variables import SECTIONS, mapping_at
from launcher.errors import InputError
from launcher.retrain.cron import MAX_COMMAND, Table

_CARRIED = re.compile(
    r"SLURM_(CONF(_SERVER)?|CLUSTERS|JWT)|SBATCH_(ACCOUNT|PARTITION|QOS|CONSTRAINT|RESERVATION|WCKEY)"
    r"|(HF|HUGGINGFACE|HUGGING_FACE|TRANSFORMERS|WANDB|MLFLOW|DATABRICKS|NCCL|GLOO|TRITON)_\w+"
    r"|(PY)?TORCH_\w+|(CUDA|HIP|ROCR)_VISIBLE_DEVICES|CUDA_(HOME|DEVICE_ORDER)|(OMP|MKL)_NUM_THREADS"
    r"|PYTHON(PATH|HOME|USERBASE|NOUSERSITE)|LD_(LIBRARY_PATH|PRELOAD)|XDG_(CACHE|CONFIG)_HOME"
    r"|SSL_CERT_(FILE|DIR)|(REQUESTS|CURL)_CA_BUNDLE|NETRC|(?i:(https?|all|no)_proxy)"
)
"""What decides which cluster, devices, libraries, caches, trackers and network a run uses."""


def key(config_file: Path, overrides: list[str]) -> str:
    """What tells entries apart. It needs no valid config, so that one can always be removed."""
    outputs = [override for override in overrides if override.startswith("output=")]
    return "\n".join([str(config_file.resolve()), *outputs])


def command(
    table: Table, config_file: Path, overrides: list[str], config: Config
) -> tuple[str, list[str]]:
    """With warnings of what cron will lack."""
    for override in overrides:
        if _may_hold_secret(override):
            name = override.partition("=")[0]
            raise InputError(f"{name}: a secret could stand in the crontab. Put it in the config.")
    variables, warnings = _variables(config_file, overrides, config)
    # `module` and `conda` exist only once the profile has been read.
    login = ["bash", "-lc", 'exec "$@"', "-"] if config.slurm and config.slurm.setup else []
    retrain = [sys.executable, "-m", "launcher", "retrain", str(config_file.absolute())]
    retrain += [*overrides, "--quiet"]
    log = ""
    if table.program == "scrontab":
        log = str(config.output / "retrain.log")  # A #SCRON line could not hold every path.
    else:
        retrain.append("--wait")  # In a job, that would hold an allocation while the run lasts.
    # Only overrides are relative to the working directory.
    folder = str(Path.cwd() if overrides else config_file.absolute().parent)
    for path in _paths():
        text = table.command(folder, [*login, "env", f"PATH={path}", *variables, *retrain], log)
        if len(text) < MAX_COMMAND - 100:
            break
    return text, warnings


def scron_options(config: Config) -> dict[str, str]:
    """`retrain` only checks and submits, so it is a small job."""
    if not config.slurm:
        raise InputError("--scrontab: needs a `slurm:` section, or its own job would train.")
    own, site = config.slurm.scrontab or ScrontabConfig(), side_jobs.of_small_job(config)
    queue = {"partition", "account", "qos", "constraint"}
    options = site.model_dump(include=queue) | own.model_dump(include=queue & own.model_fields_set)
    options |= {
        "job-name": re.sub(r"[^\w.-]", "_", f"{config.output.name}-retrain"),
        "time": math.ceil(own.time / 60),
        "mem": None if own.memory is None else f"{math.ceil(own.memory / 2**20)}M",
        "output": os.devnull,
        **{option_name(name): value for name, value in own.sbatch.items()},
    }
    wanted = ((k, v) for k, v in options.items() if v is not None and v is not False)
    return {name: "" if value is True else str(value) for name, value in wanted}


def _paths() -> list[str]:
    """The user's PATH, and for a line that gets too long the part of it that is needed."""
    own = [entry for entry in os.get_exec_path() if entry.startswith("/") and Path(entry).is_dir()]
    programs = filter(None, map(shutil.which, ("sbatch", "srun", "scontrol", "nvidia-smi")))
    needed = [str(Path(program).parent) for program in programs]
    python, system = str(Path(sys.executable).parent), ["/usr/bin", "/bin"]
    return [":".join(dict.fromkeys([python, *some, *system])) for some in (own, needed)]


def _may_hold_secret(override: str) -> bool:
    given = parse_override(override, 1, []).plain()
    retrain = mapping_at(given, "retrain")
    env = [item for key in SECTIONS for item in mapping_at(given, f"{key}.env").items()]
    return (
        bool(retrain.get("webhook"))
        or secrets.holds_secret(str(retrain))
        or any(not (value is None or secrets.is_setting(name, str(value))) for name, value in env)
    )


def _variables(
    config_file: Path, overrides: list[str], config: Config
) -> tuple[list[str], list[str]]:
    """`NAME=value` for what `retrain` needs of this environment, and warnings of the rest."""
    shared = config.slurm and config.slurm.side_resources
    jobs = filter(None, (config.slurm, shared, config.merge.slurm if config.merge else None))
    inherited = {name for job in jobs for name, value in job.env.items() if value is None}
    with variables_used() as named:
        load(config_file, overrides)
    variables, warnings = [], []
    for name, value in sorted(os.environ.items()):
        if name == "PATH":
            continue
        # What the config names is part of a path, and so counts as a plain setting.
        if name in named:
            public = not secrets.holds_secret(f"{name}={value}")
        elif _CARRIED.fullmatch(name) or name in inherited:
            public = secrets.is_setting(name, value)
        else:
            continue
        if public:
            variables.append(f"{name}={value}")
        else:
            warnings.append(
                f"{name} is a secret, or could be one, so the entry does not hold it. If runs need "
                "it, log in with its tool, or put it under slurm.env in a file that only you can "
                "read."
            )
    return variables, warnings
