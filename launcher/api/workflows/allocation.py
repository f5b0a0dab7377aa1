"""Carrying out a run in the user's own allocation, or under torchrun or accelerate."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from launcher.api import progress
from launcher.api.reporting import Reporter
from launcher.cluster import topology
from launcher.config.loading import Loaded
from launcher.errors import InputError, RunError
from launcher.runs.folder import RunFolder
from launcher.stages import claim, execute, launched, own_job, submission
from launcher.stages.settings import load_run
from launcher.stages.status import Status, status
from launcher.stages.train import train


def run(
    config: Path,
    overrides: Sequence[str],
    chain: bool,
    restart: bool,
    reporter: Reporter,
    extend: bool = False,
) -> tuple[Status, bool] | None:
    """The run's status, and whether this job is to come back to it. None on all ranks but one."""
    earlier = own_job.earlier_run()
    loaded = (
        load_run(earlier.submitted_file)
        if earlier
        else load_run(config, overrides, restart, extend)
    )
    if chain and not loaded.config.merge:
        loaded = load_run(config, [*overrides, "merge=true"], restart, extend)
    folder = RunFolder(loaded.config.output)
    own_job.remember(folder)
    try:
        if not launched.is_launched():
            _in_allocation(loaded, chain, restart, reporter)
        elif chain:
            raise InputError(
                "--chain does not work under torchrun. Use slurm/merge.sbatch after it."
            )
        elif not launched.serve(loaded, restart, reporter.show_plan):
            return None
    except claim.AlreadyUnderWay:
        raise RunError(f"{folder.path} is already under way elsewhere.") from None
    now = status(folder)
    own = execute.unfinished(folder, os.environ.get("SLURM_JOB_ID"))
    interrupted = own and folder.record(own[0]).state == "running" and not launched.is_launched()
    if not (unfinished := bool(interrupted) or folder.record("train").state == "pending"):
        own_job.forget()
    return now, unfinished


def _in_allocation(loaded: Loaded, chain: bool, restart: bool, reporter: Reporter) -> None:
    job = os.environ.get("SLURM_JOB_ID")
    if not job:
        raise InputError(
            "`run` belongs inside sbatch, salloc, torchrun or `accelerate launch`, and this is "
            "none of them. Use `submit` to queue the run, or to train on this machine."
        )
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        raise InputError("`run` starts the ranks itself. Leave out the srun in front of it.")
    folder, ranks = RunFolder(loaded.config.output), topology.allocated(loaded.config)
    # After a requeue the job's id proves whose run it is. A dead node may still hold the lock.
    held: AbstractContextManager[Any] = nullcontext()
    if not own_job.is_requeued(folder):
        report = claim.checked(loaded, restart, ranks)
        report.warnings += topology.shortages(ranks, report.host_memory)
        chained = submission.chained_merge(loaded.config, report, job) if chain else []
        reporter.show_plan(report)
        held = submission.taken_on(loaded, report, restart, job, chained)
    with held, progress.watching(folder, reporter):
        execute.foreground(folder, lambda: train(folder, ranks, job), job)
