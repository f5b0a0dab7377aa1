import os
from contextlib import AbstractContextManager, nullcontext
from typing import Annotated, Any

import typer

from launcher.cli import progress
from launcher.cli.options import ConfigFile, Json, Overrides, Restart
from launcher.cli.status import conclude, show
from launcher.cli.submit import show_plan
from launcher.cluster import layout
from launcher.config.loading import Loaded
from launcher.errors import InputError, RunError
from launcher.runs.folder import RunFolder
from launcher.stages import claim, execute, launched, own_job, submission
from launcher.stages.settings import load_run
from launcher.stages.status import status
from launcher.stages.train import train


def run(
    config: ConfigFile,
    overrides: Overrides = None,
    chain: Annotated[
        bool, typer.Option("--chain", help="Queue the merge as a CPU job that follows this one.")
    ] = False,
    restart: Restart = False,
    json: Json = False,
) -> None:
    earlier = own_job.earlier_run()
    loaded = (
        load_run(earlier.submitted_file) if earlier else load_run(config, overrides or (), restart)
    )
    if chain and not loaded.config.merge:
        loaded = load_run(config, [*(overrides or ()), "merge=true"], restart)
    folder = RunFolder(loaded.config.output)
    own_job.remember(folder)
    try:
        if not launched.is_launched():
            _in_allocation(loaded, chain, restart, json)
        elif chain:
            raise InputError(
                "--chain does not work under torchrun. Use slurm/merge.sbatch after it."
            )
        elif not launched.serve(loaded, restart, lambda report: show_plan(report, json)):
            return
    except claim.AlreadyUnderWay:
        raise RunError(f"{folder.path} is already under way elsewhere.") from None
    now = status(folder)
    # Exit code 0 would release the jobs that depend on this one.
    if folder.record("train").state == "pending":
        show(now, json)
        raise typer.Exit(1)
    own_job.forget()
    conclude(now, json)


def _in_allocation(loaded: Loaded, chain: bool, restart: bool, json: bool) -> None:
    job = os.environ.get("SLURM_JOB_ID")
    if not job:
        raise InputError(
            "`run` belongs inside sbatch, salloc, torchrun or `accelerate launch`, and this is "
            "none of them. Use `submit` to queue the run, or to train on this machine."
        )
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        raise InputError("`run` starts the ranks itself. Leave out the srun in front of it.")
    folder, ranks = RunFolder(loaded.config.output), layout.allocated(loaded.config)
    # After a requeue the job's id proves whose run it is. A dead node may still hold the lock.
    held: AbstractContextManager[Any] = nullcontext()
    if not own_job.is_requeued(folder):
        report = claim.checked(loaded, restart, ranks)
        report.warnings += layout.shortages(ranks, report.host_memory)
        chained = submission.chained_merge(loaded.config, report, job) if chain else {}
        show_plan(report, json)
        held = submission.taken_on(loaded, report, restart, job, chained)
    with held, progress.watching(folder):
        execute.foreground(folder, lambda: train(folder, ranks, job), job)
