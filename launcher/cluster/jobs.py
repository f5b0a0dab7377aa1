"""Turning resources into a batch script, and queueing it through submitit."""

import math
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from launcher import secrets
from launcher.cluster import environment, slurm
from launcher.cluster.layout import planned
from launcher.config.schema import Config
from launcher.config.slurm import Resources, side_job
from launcher.errors import InputError, RunError

_OURS = {
    "array": "submit one run for each setting",
    "clusters": "submit from a login node of that cluster",
    "cpus-per-task": "set cpus_per_task",
    "error": "logs go to the run folder",
    "export": "set env",
    "gpus": "set gpus_per_node",
    "gpus-per-node": "set gpus_per_node",
    "gpus-per-task": "it hides a node's other GPUs from NCCL; set gpus_per_node",
    "no-requeue": "set slurm.requeue",
    "nodes": "set slurm.nodes",
    "ntasks": "set engine.ranks_per_node",
    "ntasks-per-node": "set engine.ranks_per_node",
    "output": "logs go to the run folder",
    "requeue": "set slurm.requeue",
    "signal": "set slurm.stop_margin",
    "time": "set time",
    "wrap": "put shell lines into setup",
}


@dataclass(frozen=True)
class Request:
    """One job. `cpus` and `memory` are estimates, for where the resources name none."""

    name: str
    resources: Resources
    log: Path
    nodes: int = 1
    tasks_per_node: int = 1
    cpus: int | None = None
    memory: int | None = None
    after: str | None = None
    requeue: bool = True
    supervises: bool = False
    """The job's function runs as the batch script, and starts the ranks itself."""


def script(request: Request) -> str:
    from submitit.slurm.slurm import _make_sbatch_string

    folder = _submitit_folder(request)
    command = f"{_python(request)} -u -m submitit.core._submit {shlex.quote(str(folder))}"
    return _make_sbatch_string(command=command, folder=folder, **_parameters(request))


def queue(request: Request, function: Callable[..., None], *arguments: Any) -> str:
    """Queue a job that calls the function, and return the job's id."""
    import submitit
    from submitit.core.utils import FailedJobError, FailedSubmissionError

    request.log.parent.mkdir(parents=True, exist_ok=True)
    executor = submitit.SlurmExecutor(_submitit_folder(request), python=_python(request))
    executor.update_parameters(**_parameters(request))
    try:
        with environment.replaced(environment.for_sbatch(request.resources)):
            return executor.submit(function, *arguments).job_id
    except (FailedJobError, FailedSubmissionError) as error:
        raise RunError(f"Slurm did not take the job {request.name}: {error}") from None


def fitted(request: Request) -> tuple[Request, list[str]]:
    """The request without our own estimates if the cluster cannot meet them, and a warning."""
    refusal = _refusal(request)
    if refusal is None:
        return request, []
    for smaller in (
        replace(request, cpus=None),
        replace(request, memory=None),
        replace(request, cpus=None, memory=None),
    ):
        if _refusal(smaller) is None:
            return smaller, [
                f"Slurm refused the estimated CPUs or memory of {request.name} ({refusal}), so "
                "the cluster's defaults apply. Set cpus_per_task and memory to choose."
            ]
    raise InputError(f"slurm: the cluster refuses the job {request.name}: {refusal}")


def check_request(config: Config) -> None:
    """Raise if Slurm would not run this config's jobs."""
    assert config.slurm
    layout = planned(config)
    log = config.output / "logs" / "check.log"
    requests = {"slurm": Request("train", config.slurm, log, layout.nodes, layout.ranks_per_node)}
    problems = _mistakes("slurm", config.slurm)
    if config.merge:
        resources = side_job(config.slurm, config.merge.slurm)
        requests["merge.slurm" if config.merge.slurm else "merge"] = Request(
            "merge", resources, log
        )
        problems += _mistakes("merge.slurm", config.merge.slurm or Resources())
    _raise_any(problems)
    for key, request in requests.items():
        if refusal := _refusal(request):
            advice = " Its resources are set under merge.slurm." if key == "merge" else ""
            key = _blamed(key, refusal) if key == "slurm" else key
            raise InputError(
                f"{key}: the cluster refuses the {request.name} job: {refusal}.{advice}"
            )


def queue_command(
    arguments: list[str], resources: Resources, *, memory: int, logs: Path, wait: bool
) -> str:
    """Queue `python -m launcher ARGUMENTS` as a job of one task, and return the job's id."""
    _raise_any(_mistakes("slurm", resources))
    if re.search(r"[%\\]", str(logs)):
        raise InputError(f"{logs}: Slurm cannot write logs to a path with % or a backslash.")
    log = logs / f"{arguments[0]}.log"
    request, warnings = fitted(Request(arguments[0], resources, log, cpus=2, memory=memory))
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)
    job_id = queue(request, _run_command, arguments)
    if wait and (state := _final_state(job_id)) != "COMPLETED":
        said = log.read_text(errors="replace").splitlines() if log.exists() else []
        errors = [line.removeprefix("error: ") for line in said if line.startswith("error: ")]
        raise RunError(" ".join([f"Job {job_id} ended as {state}.", *errors[-1:], f"See {log}."]))
    return job_id


def _run_command(arguments: list[str]) -> None:
    environment.settle_in(1)
    sys.argv[1:] = arguments
    runpy.run_module("launcher", run_name="__main__")


def _final_state(job_id: str) -> str:
    pause = 1.0
    while (job := slurm.patiently(lambda: slurm.job(job_id))) and job.alive:
        time.sleep(pause := min(pause * 1.2, 30))
    return job.state if job else "unknown to Slurm"


def _raise_any(problems: list[str]) -> None:
    if missing := [name for name in ("sbatch", "srun", "scontrol") if not shutil.which(name)]:
        problems.append(
            f"slurm: {missing[0]} is not on the PATH. Submit from a login node (under cron, set "
            "PATH), or give slurm=null to train on this machine."
        )
    if problems:
        raise InputError(*problems)


def _mistakes(section: str, resources: Resources) -> list[str]:
    problems = []
    for key in resources.sbatch:
        if (option := _option(key)) in _OURS:
            problems.append(f"{section}.sbatch.{key}: cannot be set here: {_OURS[option]}.")
        elif not re.fullmatch(r"[a-z][a-z0-9-]+", option):
            problems.append(f"{section}.sbatch.{key}: use an option's long name, such as exclude.")
    if "gpu" in str(resources.sbatch.get("gres", "")):
        problems.append(f"{section}.sbatch.gres: ask for GPUs with gpus_per_node and gpu_type.")
    words = resources.model_dump(include={"partition", "account", "qos", "constraint", "gpu_type"})
    for key, value in (words | {f"sbatch.{k}": v for k, v in resources.sbatch.items()}).items():
        if not str(value).isprintable():
            problems.append(f"{section}.{key}: must be one line of text.")
    for name in resources.env:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            problems.append(f"{section}.env.{name}: is not the name of a variable.")
    for number, line in enumerate(resources.setup, 1):
        if subprocess.run(["bash", "-n"], input=line, capture_output=True, text=True).returncode:
            problems.append(f"{section}.setup: entry {number} is not a complete shell command.")
    if resources.srun and shutil.which("srun"):
        try:
            slurm.command("srun", *srun_options(resources), "--version")
        except slurm.SlurmError as error:
            problems.append(f"{section}.srun: {error}")
    return problems


def _refusal(request: Request) -> str | None:
    try:
        with environment.replaced(environment.for_sbatch(request.resources)):
            slurm.command("sbatch", "--test-only", stdin=script(replace(request, after=None)))
    except slurm.SlurmError as error:
        if slurm.is_away(error):
            raise
        return re.sub(r"sbatch: (error: )?", "", str(error))
    return None


def _blamed(section: str, refusal: str) -> str:
    keys = {
        "account": "account",
        "qos": "qos",
        "time limit": "time",
        "invalid partition": "partition",
        "memory": "memory",
        "feature": "constraint",
        "gres": "gpus_per_node",
        "node count": "nodes",
        "unrecognized option": "sbatch",
    }
    return next((f"{section}.{k}" for word, k in keys.items() if word in refusal.lower()), section)


def srun_options(resources: Resources) -> list[str]:
    """The user's options as words: an entry may be `--name value` as well as `--name=value`."""
    spaced = re.compile(r"(-[\w-]+) +(.*)")
    matches = ((entry, spaced.fullmatch(entry)) for entry in resources.srun)
    return [word for entry, match in matches for word in (match.groups() if match else [entry])]


def _option(key: str) -> str:
    return key.lstrip("-").replace("_", "-")


def _submitit_folder(request: Request) -> Path:
    return request.log.parent / "submitit"


def _python(request: Request) -> str:
    if request.supervises:
        # Signals that are meant for the batch script must reach the supervisor, not a shell.
        return f"exec {shlex.quote(sys.executable)}"
    return shlex.quote(request.resources.python or sys.executable)


def _parameters(request: Request) -> dict[str, Any]:
    asked = request.resources
    extra = {_option(key): value for key, value in asked.sbatch.items() if value is not False}
    cpus = asked.cpus_per_task or (None if "cpus-per-gpu" in extra else request.cpus)
    memory = asked.memory
    if memory is None and not {"mem", "mem-per-cpu", "mem-per-gpu"} & extra.keys():
        memory = request.memory
    gpus = ":".join(filter(None, ["gpu", asked.gpu_type, str(asked.gpus_per_node)]))
    joined = {
        "gres": [gpus if asked.gpus_per_node else None, extra.pop("gres", None)],
        "dependency": [request.after and f"afterok:{request.after}", extra.pop("dependency", None)],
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
        "setup": _setup(asked),
        "additional_parameters": options | extra,
    }


def _setup(resources: Resources) -> list[str]:
    # Secrets travel in sbatch's environment. The rest is repeated here, to beat the setup lines.
    stored = secrets.public(resources.env)
    exports = [f"export {k}={shlex.quote(v)}" for k, v in stored.items() if v is not None]
    # `set -e` would also trip over harmless failures inside `module` and `conda`.
    guarded = [
        f'{{ :\n{line}\n}} || {{ echo "error: entry {number} of slurm.setup failed" >&2; exit 1; }}'
        for number, line in enumerate(resources.setup, 1)
    ]
    return guarded + exports
