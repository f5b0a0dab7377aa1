"""What the job's variables and trackers need, as far as it shows without asking a server."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import entry_points
from pathlib import Path
from urllib.parse import unquote, urlsplit

from launcher import install
from launcher.checks.disk import require_writable
from launcher.config.schema import Config
from launcher.errors import InputError

_WANDB_MODES = ("online", "offline", "shared", "disabled", "dryrun", "run")
_SERVERS = ("http", "https", "databricks", "databricks-uc", "uc")
_DATABASES = ("sqlite", "postgresql", "mysql", "mssql")
_URI = "trackers.use: MLFLOW_TRACKING_URI"


def check(config: Config, queued: bool, trackers: Sequence[str] | None = None) -> list[str]:
    """Raises for what cannot work, and returns warnings. `trackers` are those that run here."""
    trackers = config.trackers.names if trackers is None else trackers
    slurm = config.slurm if queued else None
    given = slurm.env if slurm else {}
    env = dict(os.environ) | {name: value for name, value in given.items() if value is not None}
    warnings = [
        f"slurm.env.{name}: has no value here and none in your environment, so the job lacks it. "
        "A run does not store what could be a secret. Export it, or give it again."
        for name in given
        if name not in env
    ]
    problems: list[str] = []
    if "wandb" in trackers:
        problems += _wandb(config, env)
    if "mlflow" in trackers:
        problems += _mlflow(config, env)
    if slurm and slurm.setup:
        # These lines may set the variables, but not the project.
        uncertain = [problem for problem in problems if problem.startswith("trackers.use")]
        warnings += [f"{problem} (Unless slurm.setup sees to it.)" for problem in uncertain]
        problems = [problem for problem in problems if problem not in uncertain]
    problems += [
        f"trackers.use: needs {name}. Install it, or this package's `{name}` extra."
        for name in install.missing(tuple(trackers))
    ]
    if problems:
        raise InputError(*problems)
    return warnings


def _wandb(config: Config, env: Mapping[str, str]) -> Iterator[str]:
    project = config.trackers.project or env.get("WANDB_PROJECT", "")
    if len(project) > 128 or re.search(r"[/\\#?%:]", project):
        where = "trackers.project:" if config.trackers.project else "trackers.use: WANDB_PROJECT"
        yield (
            f'{where} is "{project}", but a W&B project has up to 128 characters, and none of '
            "/ \\ # ? % :. A team's name goes in WANDB_ENTITY."
        )
    if (mode := env.get("WANDB_MODE") or "online") not in _WANDB_MODES:
        yield f'trackers.use: WANDB_MODE must be online, offline or disabled, not "{mode}".'
    if not re.match(r"https?://\S+$|$", env.get("WANDB_BASE_URL", "")):
        yield "trackers.use: WANDB_BASE_URL must start with https:// or http://."


def _mlflow(config: Config, env: Mapping[str, str]) -> Iterator[str]:
    if (project := config.trackers.project) and not 0 < len(project.strip()) <= 500:
        yield "trackers.project: the name of an MLflow experiment has 1 to 500 characters."
    if not (uri := env.get("MLFLOW_TRACKING_URI")):
        yield (
            f"{_URI} is not set. Export it or put it under slurm.env: a server's URL, a folder, or "
            "sqlite:///FILE."
        )
        return
    try:
        _require_store(uri, env)
    except InputError as error:
        yield from error.problems
    except ValueError:  # Its text may quote the password.
        yield f"{_URI} is not a valid URL."


def _require_store(uri: str, env: Mapping[str, str]) -> None:
    parts = urlsplit(uri)
    kind = parts.scheme.partition("+")[0]
    if kind in ("", "file") and not re.match(r"[\d.]+:\d+", uri):
        if env.get("MLFLOW_ALLOW_FILE_STORE", "true").lower() not in ("true", "1"):
            raise InputError(f"{_URI} is a folder, which MLFLOW_ALLOW_FILE_STORE forbids.")
        if parts.netloc not in ("", "localhost"):
            raise InputError(f"{_URI} needs three slashes before a folder: file:///scratch/mlruns.")
        require_writable(Path(unquote(parts.path)).absolute(), _URI)
    elif kind in _DATABASES:
        _require_database(uri)
    elif kind in _SERVERS:
        if kind.startswith("http") and (not parts.hostname or parts.port == 0):
            raise InputError(f"{_URI} names no server, as http://host:5000 does.")
    elif not entry_points(group="mlflow.tracking_store", name=kind):
        raise InputError(f"{_URI} must be a folder, or start with http://, https:// or sqlite:///.")


def _require_database(uri: str) -> None:
    try:
        import alembic  # noqa: F401
        import sqlalchemy

        try:
            url = sqlalchemy.create_engine(uri).url  # This loads the driver, and does not connect.
        except sqlalchemy.exc.ArgumentError:
            raise InputError(f"{_URI} is not a database's URL, such as sqlite:///FILE.") from None
    except ImportError as error:
        raise InputError(
            f"{_URI} is a database, but {error.name} is missing. Install it, or name a folder."
        ) from None
    if url.get_backend_name() == "sqlite":
        require_writable(Path(url.database or "").absolute().parent, _URI)
