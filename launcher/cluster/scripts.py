"""Turning resources into a batch script, as submitit writes it."""

import math
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher import secrets
from launcher.compat.submitit import batch_script
from launcher.config.slurm import Resources, option_name, split_srun


@dataclass(frozen=True)
class JobRequest:
    """One job. `cpus` and `memory` are estimates, for where the resources name none."""

    name: str
    resources: Resources
    log: Path
    nodes: int = 1
    tasks_per_node: int = 1
    cpus: int | None = None
    memory: int | None = None
    after: str | None = None
    """The jobs that must have ended, joined by colons. How they ended is in the run folder."""
    requeue: bool = True
    supervises: bool = False
    """The job's function runs as the batch script, and starts its steps itself."""
    array: int = 1
    """With more than one, it is an array of so many tasks."""
    throttle: int | None = None
    """How many of those may run at the same time."""


def script(request: JobRequest) -> str:
    return batch_script(python(request), submitit_folder(request), parameters(request))


def srun_options(resources: Resources) -> list[str]:
    """The user's options, one word each. None of them can be taken for a command."""
    return split_srun(resources.srun)[0]


def submitit_folder(request: JobRequest) -> Path:
    return request.log.parent / "submitit"


def python(request: JobRequest) -> str:
    if request.supervises:
        # Signals that are meant for the batch script must reach the supervisor, not a shell.
        return f"exec {shlex.quote(sys.executable)}"
    return shlex.join(request.resources.python_command)


def parameters(request: JobRequest) -> dict[str, Any]:
    asked = request.resources
    extra = {option_name(key): value for key, value in asked.sbatch.items() if value is not False}
    cpus = asked.cpus_per_task or (None if "cpus-per-gpu" in extra else request.cpus)
    memory = asked.memory
    if memory is None and not {"mem", "mem-per-cpu", "mem-per-gpu"} & set(
        map(option_name, asked.sbatch)
    ):
        memory = request.memory
    gpus = ":".join(filter(None, [asked.gpu_type, str(asked.gpus_per_node)]))
    how = asked.gpu_request if asked.gpus_per_node else "none"
    joined: dict[str, list[Any]] = {
        "clusters": [asked.cluster],
        "gres": [how == "gres" and f"gpu:{gpus}", extra.pop("gres", None)],
        "gpus-per-node": [how == "gpus-per-node" and gpus],
        "dependency": [
            request.after and f"afterany:{request.after}",
            extra.pop("dependency", None),
        ],
    }
    options: dict[str, Any] = {
        "job-name": request.name,
        "output": str(request.log),
        "requeue" if request.requeue else "no-requeue": True,
        "export": "ALL",
        **{
            key: ",".join(str(p) for p in parts if p) for key, parts in joined.items() if any(parts)
        },
    }
    if request.array > 1:
        limit = f"%{request.throttle}" if request.throttle else ""
        options["array"] = f"0-{request.array - 1}{limit}"
    if request.after:
        options["kill-on-invalid-dep"] = "yes"
    return {
        "partition": asked.partition,
        "account": asked.account,
        "qos": asked.qos,
        "constraint": asked.constraint,
        "time": asked.time and math.ceil(asked.time / 60),
        "nodes": request.nodes,
        "ntasks_per_node": request.tasks_per_node,
        "cpus_per_task": cpus,
        "mem": None if memory is None else f"{math.ceil(memory / 2**20)}M",
        "job_name": None,
        "wckey": None,  # submitit's own is refused where a site enforces them
        # Slurm's warning may come a minute early, so the supervisor keeps the time itself.
        "signal_delay_s": 0,
        "stderr_to_stdout": True,
        "use_srun": not request.supervises,
        "srun_args": [
            f"--output={request.log}",
            *([f"--cpus-per-task={cpus}"] if cpus else []),
            *srun_options(asked),
        ],
        "setup": setup_lines(asked),
        "additional_parameters": options | extra,
    }


def setup_lines(resources: Resources) -> list[str]:
    # Secrets travel in sbatch's environment. All are set again at the end, to beat the setup lines.
    stored = secrets.public(resources.env)
    exports = [f"export {k}={shlex.quote(v)}" for k, v in stored.items() if v is not None]
    # `set -e` would also trip over harmless failures inside `module` and `conda`.
    guarded = [
        f'{{ :\n{line}\n}} || {{ echo "error: entry {number} of slurm.setup failed" >&2; exit 1; }}'
        for number, line in enumerate(resources.setup, 1)
    ]
    withheld = [k for k, v in resources.env.items() if v is not None and stored[k] is None]
    saved = [f'_launcher_{name}="${name}"' for name in withheld]
    # A `set -x` among the setup lines would print the values.
    restored = [f'{{ export {name}="$_launcher_{name}"; }} 2>/dev/null' for name in withheld]
    return saved + guarded + exports + restored
