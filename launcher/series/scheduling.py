"""The command with which cron calls `retrain`, and the environment that it must bring along."""

import os
import re
import shutil
import sys
from pathlib import Path

from launcher import secrets
from launcher.cluster import environment
from launcher.cluster.cron import MAX_COMMAND, Table
from launcher.config.loading import load
from launcher.config.schema import Config
from launcher.config.slurm import side_job
from launcher.errors import InputError

_CARRIED = re.compile(
    r"SLURM_CONF(_SERVER)?|SBATCH_(ACCOUNT|PARTITION|QOS)|(HF|WANDB|MLFLOW)_\w+|XDG_CACHE_HOME"
    r"|PYTHONPATH|LD_LIBRARY_PATH|CUDA_HOME|SSL_CERT_FILE|(?i:(https?|no)_proxy)"
)


def key(config_file: Path, overrides: list[str]) -> str:
    """What tells entries apart. It needs no valid config, so that one can always be removed."""
    outputs = [override for override in overrides if override.startswith("output=")]
    return "\n".join([str(config_file.resolve()), *outputs])


def command(
    table: Table, config_file: Path, overrides: list[str], config: Config
) -> tuple[str, list[str]]:
    """With warnings of what cron will lack."""
    for override in overrides:
        name, _, value = override.partition("=")
        hidden = "webhook" in override or secrets.is_secret(name.partition("env.")[2], value)
        if hidden or (name.startswith("retrain") and secrets.holds_secret(value)):
            raise InputError(f"{name}: a secret would stand in the crontab. Put it in the config.")
    carried = _variables(config_file, overrides, config)
    hidden_names = [name for name, value in carried.items() if secrets.is_secret(name, value)]
    warnings = [
        f"{name} is a secret, so the entry does not hold it. If runs need it, log in with its "
        "tool, or put it under slurm.env in a file that only you can read."
        for name in hidden_names
    ]
    variables = [f"{name}={value}" for name, value in carried.items() if name not in hidden_names]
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
    """A tick checks and submits, so it is a small job."""
    if not config.slurm:
        raise InputError("--scrontab: needs a `slurm:` section, or the tick itself would train.")
    site = side_job(config.slurm, config.merge.slurm if config.merge else None)
    return site.model_dump(include={"partition", "account", "qos"}, exclude_none=True) | {
        "job-name": re.sub(r"[^\w.-]", "_", f"{config.output.name}-retrain"),
        "time": "60",
        "mem": "4G",
        "output": os.devnull,
    }


def _paths() -> list[str]:
    """The user's PATH, and for a line that gets too long the part of it that is needed."""
    own = [entry for entry in os.get_exec_path() if entry.startswith("/") and Path(entry).is_dir()]
    programs = filter(None, map(shutil.which, ("sbatch", "srun", "scontrol", "nvidia-smi")))
    needed = [str(Path(program).parent) for program in programs]
    python, system = str(Path(sys.executable).parent), ["/usr/bin", "/bin"]
    return [":".join(dict.fromkeys([python, *some, *system])) for some in (own, needed)]


def _variables(config_file: Path, overrides: list[str], config: Config) -> dict[str, str]:
    """Those that tell where things are, and those without which the config reads otherwise."""
    inherited = [k for k, v in config.slurm.env.items() if v is None] if config.slurm else []
    now = dict(os.environ)

    def is_named(name: str) -> bool:
        with environment.replaced({other: now[other] for other in now if other != name}):
            try:
                return load(config_file, overrides).config != config
            except InputError:
                return True

    return {
        name: value
        for name, value in sorted(now.items())
        if name != "PATH" and (_CARRIED.fullmatch(name) or name in inherited or is_named(name))
    }
