"""Finding out, before anything is queued, whether Slurm would take a job."""

import re
import runpy
import shutil
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from launcher import shell
from launcher.cluster import environment, slurm
from launcher.cluster.scripts import JobRequest, script, srun_options
from launcher.cluster.topology import planned
from launcher.config.schema import Config
from launcher.config.slurm import Resources, option_name, side_job
from launcher.errors import InputError

_OURS = {
    "array": "submit one run for each setting",
    "clusters": "set slurm.cluster",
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


def fitted(request: JobRequest) -> tuple[JobRequest, list[str]]:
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
    topology = planned(config)
    log = config.output / "logs" / "check.log"
    requests = {
        "slurm": JobRequest("train", config.slurm, log, topology.nodes, topology.ranks_per_node)
    }
    problems = _mistakes("slurm", config.slurm)
    if config.merge:
        resources = side_job(config.slurm, config.merge.slurm)
        requests["merge.slurm" if config.merge.slurm else "merge"] = JobRequest(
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


def check_resources(resources: Resources) -> None:
    """Raise for the mistakes that show without asking the controller."""
    _raise_any(_mistakes("slurm", resources))


def require_gpu_build(resources: Resources) -> None:
    """Only when a job is queued: a plan for GPUs may well be made with another torch."""
    if not _may_bring_its_own_torch(resources) and (problem := _cpu_build(resources)):
        raise InputError(f"{problem} Install a CUDA or ROCm build, or name one in slurm.python.")


def gpu_build_warnings(resources: Resources) -> list[str]:
    if not (problem := _cpu_build(resources)):
        return []
    if _may_bring_its_own_torch(resources):
        return [f"{problem} Unless slurm.setup or slurm.env brings another, the job will fail."]
    return [f"{problem} The plan holds, but `submit` will not queue it with this torch."]


def _may_bring_its_own_torch(resources: Resources) -> bool:
    """A module can put one before this interpreter's, and srun's options a container."""
    return bool(resources.setup or resources.srun or "PYTHONPATH" in resources.env)


def _cpu_build(resources: Resources) -> str | None:
    if not resources.gpus_per_node or resources.python_command != [sys.executable]:
        return None
    torch = find_spec("torch")
    assert torch and torch.origin
    # That file stands alone, and importing torch takes seconds.
    build = runpy.run_path(str(Path(torch.origin).with_name("version.py")))
    if build.get("cuda") or build.get("hip"):
        return None
    return (
        f"slurm.gpus_per_node: the job asks for GPUs, but {sys.executable} has torch "
        f"{build['__version__']}, which is built without support for them."
    )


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
        if (option := option_name(key)) in _OURS:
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
        if not shell.is_complete(line):
            problems.append(f"{section}.setup: entry {number} is not a complete shell command.")
    if resources.srun and shutil.which("srun"):
        try:
            slurm.command("srun", *srun_options(resources), "--version")
        except slurm.SlurmError as error:
            problems.append(f"{section}.srun: {error}")
    return problems


def _refusal(request: JobRequest) -> str | None:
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
