"""Queueing jobs through submitit, which stores a function by name: keep those where they are."""

import re
import runpy
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from launcher.cluster import environment, scripts, slurm
from launcher.cluster.admission import check_resources, fitted
from launcher.cluster.scripts import JobRequest
from launcher.config.slurm import Resources
from launcher.errors import InputError, RunError
from launcher.runs.logs import last_lines


def queue(request: JobRequest, function: Callable[..., None], *arguments: Any) -> str:
    """Queue a job that calls the function, and return the job's id, or the array's."""
    import submitit
    from submitit.core.utils import FailedJobError, FailedSubmissionError

    request.log.parent.mkdir(parents=True, exist_ok=True)
    executor = submitit.SlurmExecutor(
        scripts.submitit_folder(request), python=scripts.python(request)
    )
    executor.update_parameters(**scripts.parameters(request))
    try:
        with environment.replaced(environment.for_sbatch(request.resources)):
            if request.array == 1:
                return executor.submit(function, *arguments).job_id
            tasks = executor.submit_array([partial(function, *arguments)] * request.array)
            return tasks[0].job_id.partition("_")[0]
    except (FailedJobError, FailedSubmissionError) as error:
        raise RunError(f"Slurm did not take the job {request.name}: {error}") from None


def queue_command(
    arguments: list[str],
    resources: Resources,
    *,
    memory: int,
    logs: Path,
    wait: bool,
    cpus: int = 2,
) -> str:
    """Queue `python -m launcher ARGUMENTS` as a job of one task, and return the job's id."""
    check_resources(resources)
    if re.search(r"[%\\]", str(logs)):
        raise InputError(f"{logs}: Slurm cannot write logs to a path with % or a backslash.")
    log = logs / f"{arguments[0]}.log"
    request, warnings = fitted(JobRequest(arguments[0], resources, log, cpus=cpus, memory=memory))
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)
    earlier = log.stat().st_size if log.exists() else 0
    job_id = queue(request, _run_command, arguments)
    if wait and (state := _final_state(job_id, environment.cluster_for(resources))) != "COMPLETED":
        said = last_lines(log, earlier)
        errors = [line.removeprefix("error: ") for line in said if line.startswith("error: ")]
        raise RunError(" ".join([f"Job {job_id} ended as {state}.", *errors[-1:], f"See {log}."]))
    return job_id


def _run_command(arguments: list[str]) -> None:
    environment.settle_in(1)
    sys.argv[1:] = arguments
    runpy.run_module("launcher", run_name="__main__")


def _final_state(job_id: str, cluster: str | None) -> str:
    pauses = slurm.pauses(longest=120)
    while (job := slurm.patiently(lambda: slurm.job(job_id, cluster))) and job.alive:
        time.sleep(next(pauses))
    return job.state if job else "unknown to Slurm"
