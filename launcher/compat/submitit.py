"""submitit's private API."""

import shlex
from pathlib import Path
from typing import Any


def batch_script(python: str, folder: Path, parameters: dict[str, Any]) -> str:
    """What a `SlurmExecutor` with these settings would give to sbatch. Nothing is written."""
    from submitit.slurm.slurm import _make_sbatch_string

    command = f"{python} -u -m submitit.core._submit {shlex.quote(str(folder))}"
    return _make_sbatch_string(command=command, folder=folder, **parameters)
