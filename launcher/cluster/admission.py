"""Finding out, before anything is queued, whether Slurm would take a job."""

import math
import re
import shutil
import sys
from bisect import bisect_left
from dataclasses import replace

from launcher import shell
from launcher.cluster import environment, gpus, partitions, slurm
from launcher.cluster.scripts import JobRequest, script, srun_options
from launcher.cluster.topology import planned
from launcher.config import side_jobs
from launcher.config.fields import format_size
from launcher.config.schema import Config
from launcher.config.side_jobs import SideJob
from launcher.config.slurm import Resources, option_name
from launcher.errors import InputError

_NODES_AWAY = re.compile("node configuration is not available|Required node not available")
_TOO_MANY_JOBS = re.compile(r"MaxSubmitJob|GrpSubmitJob")
_BLAMED = {
    "gres|generic resource": "gpus_per_node",
    "time limit|wall": "time",
    "mem": "memory",
    "feature|constraint": "constraint",
    "node count|(max|min)node": "nodes",
    "processors|cpu": "cpus_per_task",
    "invalid account|invalid association|account (is|must)": "account",
    "partition": "partition",
    "qos": "qos",
    "--cluster|database|cluster name": "cluster",
    "unrecognized option": "sbatch",
}
"""The key to change, by the words of a refusal."""
_OURS = {
    "array": "a sweep section makes an array",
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


def fitted(request: JobRequest, name: str | None = None) -> tuple[JobRequest, list[str]]:
    """The request as the cluster takes it, and warnings about what had to change for that."""
    name = name or request.name
    if request.resources.sbatch.get("mem") is False:
        request = _by_cpus(request) or replace(request, memory=None)
    # Where the nodes are the job's anyway, the estimate would only be a cap.
    is_cap = 0 < (request.memory or 0) <= partitions.memory_of_whole_nodes(request.resources)
    if is_cap and _refusal(whole := replace(request, memory=0)) is None:
        return whole, []
    if (refusal := _refusal(request)) is None:
        return request, []
    bare, warnings = _admitted(replace(request, cpus=None, memory=None), name)
    request = replace(request, resources=bare.resources)
    if warnings and ((refusal := _refusal(request)) is None or _may_wait(request, refusal)):
        return request, warnings
    request, lost = _with_fewer_estimates(request, name, refusal)
    return request, warnings + lost


def check_request(config: Config, every: bool = False) -> None:
    """Raise if Slurm would not run this config's jobs.

    Only the plan shows whether a run has a prepare or promote job. `every` tries those too.
    """
    assert config.slurm
    shared, own = config.slurm.side_resources, config.merge and config.merge.slurm
    sections = {"slurm": config.slurm, side_jobs.SHARED: shared, "merge.slurm": own}
    _raise_any([text for key, one in sections.items() if one for text in _mistakes(key, one)])
    ranks, log = planned(config), config.output / "logs" / "check.log"
    _admitted(JobRequest("train", config.slurm, log, ranks.nodes, ranks.ranks_per_node), "train")
    if side_jobs.is_inline(config):
        return
    wanted = {
        "mine": config.task.mining and side_jobs.of_mining(config),
        "merge": config.merges and side_jobs.of_merge(config),
        "evaluate": (every or config.evaluate) and side_jobs.of_evaluation(config),
        "export": bool(config.export) and side_jobs.of_small_job(config),
        "prepare": (every or shared) and side_jobs.of_small_job(config),
    }
    for name, resources in wanted.items():
        if resources:
            _admitted(JobRequest(name, resources, log), name)


def is_one_job_too_many(error: Exception) -> bool:
    return bool(_TOO_MANY_JOBS.search(str(error)))


def takes(request: JobRequest) -> bool:
    return _refusal(request) is None


def room(request: JobRequest, wanted: int) -> int:
    """How many of `wanted` more jobs this user may queue, for a request that the cluster takes.

    Each task of an array counts as a job, also for `--test-only`. So this needs no look into the
    accounting database, which many sites close. Beyond the largest array, it can only hope.
    """

    def too_many(count: int) -> bool:
        return bool(_TOO_MANY_JOBS.search(_refusal(replace(request, array=count)) or ""))

    most = min(wanted, slurm.settings(environment.cluster_for(request.resources)).largest_array)
    if most < 2 or not too_many(most):
        return wanted
    return bisect_left(range(2, most), True, key=too_many) + 1


def _admitted(request: JobRequest, name: str) -> tuple[JobRequest, list[str]]:
    """A side job takes over what it must from training: its constraint, and then its GPUs."""
    if (refusal := _refusal(request)) is None:
        return request, []
    if _may_wait(request, refusal):
        return request, [
            f"slurm: the nodes that are in service now cannot run the {name} job ({refusal}). "
            "It may wait until others are back."
        ]
    asked = request.resources
    if isinstance(asked, SideJob) and not _TOO_MANY_JOBS.search(refusal):
        for more in asked.conceding():
            again = _refusal(larger := replace(request, resources=more))
            if again is None or _may_wait(larger, again):
                taken = [
                    f"{key}: {getattr(more, key)}"
                    for key in ("constraint", "gpus_per_node")
                    if getattr(more, key) != getattr(asked, key)
                ]
                return larger, [
                    f"{asked.key}: the cluster takes the {name} job only with training's kind of "
                    f"node, so it asks for {' and '.join(taken)}. Name another queue there, or "
                    "set slurm.side_jobs=inline."
                ]
    raise InputError(_explained(asked, name, refusal))


def _may_wait(request: JobRequest, refusal: str) -> bool:
    """`--test-only` refuses a job whose nodes are away, in the words for one that never fits."""
    size = request.nodes, request.tasks_per_node
    return bool(_NODES_AWAY.search(refusal)) and partitions.may_fit_later(request.resources, *size)


def _with_fewer_estimates(
    request: JobRequest, name: str, refusal: str
) -> tuple[JobRequest, list[str]]:
    """For a request that the cluster takes without them."""
    asked = request.resources
    key = asked.key if isinstance(asked, SideJob) else "slurm"
    tries = replace(request, cpus=None), replace(request, memory=None)
    taken = next((one for one in tries if _refusal(one) is None), replace(tries[0], memory=None))
    if request.memory and not taken.memory and _refusal(replace(taken, memory=2**20)):
        # No amount will do. Where --mem is forbidden, memory comes with the CPUs or the node.
        if enough := _by_cpus(request):
            return enough, []
        return taken, [
            f"{key}: the cluster takes no request for memory, so the {name} job gets the default. "
            f"It needs about {format_size(request.memory)}. If that is more, raise cpus_per_task."
        ]
    return taken, [
        f"{key}: Slurm refused the estimated CPUs or memory of the {name} job ({refusal}), so the "
        "cluster's defaults apply. Set cpus_per_task and memory to choose."
    ]


def _by_cpus(request: JobRequest) -> JobRequest | None:
    """The request with as many CPUs as bring its memory along, if the cluster takes that."""
    if not (request.memory and (rate := partitions.memory_per_cpu(request.resources))):
        return None
    cpus = math.ceil(request.memory / rate / request.tasks_per_node)
    enough = replace(request, cpus=max(cpus, request.cpus or 1), memory=None)
    chosen = request.resources.cpus_per_task or cpus
    return enough if chosen >= cpus and _refusal(enough) is None else None


def _explained(asked: Resources, name: str, refusal: str) -> str:
    said = f"the cluster refuses the {name} job: {refusal.rstrip('.')}."
    if _TOO_MANY_JOBS.search(refusal):
        return f"slurm.qos: {said} You have as many jobs queued as you may. Wait for one to end."
    found = (key for words, key in _BLAMED.items() if re.search(words, refusal.lower()))
    blamed = next(found, None)
    if isinstance(asked, SideJob):
        said += " slurm.side_jobs=inline runs it inside the train job."
        if asked.needs_gpus and name == "evaluate":
            said += f" It has evaluate.gpus, and follows {asked.key} only if that has GPUs too."
        return f"{asked.key}{f'.{blamed}' * (blamed in Resources.model_fields)}: {said}"
    if "Invalid generic resource" in refusal:
        said += " If the cluster does not count its GPUs, set slurm.gpu_request=none."
    return f"slurm.{blamed}: {said}" if blamed else f"slurm: {said}"


def check_resources(resources: Resources) -> None:
    """Raise for the mistakes that show without asking the controller."""
    _raise_any(_mistakes("slurm", resources))


def require_gpu_build(resources: Resources) -> None:
    """Only when a job is queued: a plan for GPUs may well be made with another torch."""
    if not _may_bring_its_own_torch(resources) and (problem := _cpu_build(resources)):
        advice = " Install a CUDA or ROCm build, or name one in slurm.python."
        raise InputError(problem + advice * ("slurm.python" not in problem))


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
    if not resources.needs_gpus or resources.python_command != [sys.executable]:
        return None
    if not (build := gpus.torch_build()):  # The login node's install may be the small one.
        return None
    if build.get("cuda") or build.get("hip"):
        return gpus.lacking_kernels(resources.gpu_type, build)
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
    names = {"cluster", "partition", "account", "qos", "constraint", "gpu_type"}
    words = resources.model_dump(include=names)
    for key, value in (words | {f"sbatch.{k}": v for k, v in resources.sbatch.items()}).items():
        if not str(value).isprintable():
            problems.append(f"{section}.{key}: must be one line of text.")
    for number, line in enumerate(resources.setup, 1):
        if not shell.is_complete(line):
            problems.append(f"{section}.setup: entry {number} is not a complete shell command.")
    if resources.srun and shutil.which("srun"):
        try:
            slurm.command("srun", *srun_options(resources), "--version")
        except slurm.SlurmError as error:
            problems.append(
                f"{section}.srun: {error} Only srun's options belong here. A command that is to "
                f"start Python belongs in {section}.python."
            )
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
