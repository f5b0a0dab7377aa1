import os
from contextlib import AbstractContextManager
from typing import Annotated, Any

import typer

from launcher.cli import progress
from launcher.cli.options import ConfigFile, Json, Overrides, Restart
from launcher.cli.status import conclude, show
from launcher.cli.submit import show_plan
from launcher.cluster import layout
from launcher.config.loading import Loaded, load
from launcher.errors import InputError, RunError
from launcher.runs.folder import RunFolder
from launcher.runs.status import status
from launcher.stages import claim, execute, launched, submission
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
    """Carry out a run in your own allocation, or as the program of torchrun or accelerate."""
    loaded = load(config, overrides or ())
    if chain and not loaded.config.merge:
        loaded = load(config, [*(overrides or ()), "merge=true"])
    folder = RunFolder(loaded.config.output)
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
    held: AbstractContextManager[Any]
    if submission.is_requeued(folder):
        held = submission.holding(folder)  # with the stored config, whatever became of the file
    else:
        report = claim.checked(loaded, restart, ranks)
        chained = submission.chained_merge(loaded.config, report, job) if chain else {}
        show_plan(report, json)
        held = submission.taken_on(loaded, report, restart, job, chained)
    with held, progress.watching(folder):
        execute.foreground(folder, lambda: train(folder, ranks, job), job)
