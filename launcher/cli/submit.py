import shlex
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from launcher.cli import check, progress
from launcher.cli.console import err, out, print_json, warn
from launcher.cli.options import ConfigFile, Json, Overrides, Restart
from launcher.cli.status import conclude
from launcher.cluster import layout
from launcher.cluster.scripts import script
from launcher.config.loading import Loaded
from launcher.runs.folder import RunFolder
from launcher.stages import cancelling, claim, execute, requests, submission
from launcher.stages.settings import load_run
from launcher.stages.status import status
from launcher.stages.train import train

if TYPE_CHECKING:
    from launcher.checks.report import CheckReport


def submit(
    config: ConfigFile,
    overrides: Overrides = None,
    wait: Annotated[
        bool, typer.Option("--wait", help="Follow the jobs to their end, and exit with the result.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check, print the batch scripts, and start nothing.")
    ] = False,
    restart: Restart = False,
    json: Json = False,
) -> None:
    loaded = load_run(config, overrides or (), restart)
    run = RunFolder(loaded.config.output)
    try:
        report = claim.checked(loaded, restart)
        stages = requests.stages(loaded.config, report.plan)
        wanted = (
            submission.job_requests(loaded.config, report, stages) if loaded.config.slurm else {}
        )
        show_plan(report, json)
        if dry_run:
            _print_scripts(wanted, list(stages), json)
            return
        if wanted:
            started = bool(submission.queue(loaded, report, wanted, restart))
        else:
            started = _run_here(loaded, report, restart)
        if not started:
            err.print("This run is already done.")
    except claim.AlreadyUnderWay:
        err.print("This run is already under way, so nothing was changed.")
        wait = (wait or not loaded.config.slurm) and not dry_run

    now = status(run)
    if now.active and wait:
        try:
            now = progress.follow(run)
        except KeyboardInterrupt:
            err.print(f"The run goes on. To end it: python -m launcher cancel {_quoted(run)}")
            raise typer.Exit(1) from None
        cancelling.settle(run)
    elif now.active:
        err.print(f"Follow it with: python -m launcher status {_quoted(run)}")
    conclude(now, json)


def show_plan(report: "CheckReport", json: bool) -> None:
    if json:
        for warning in report.warnings:
            warn(warning)
    else:
        check.show(report, brief=True)


def _run_here(loaded: Loaded, report: "CheckReport", restart: bool) -> bool:
    run, ranks = RunFolder(loaded.config.output), layout.planned(loaded.config)
    with submission.taken_on(loaded, report, restart, None, {}) as left:
        if left:
            with progress.watching(run):
                execute.foreground(run, lambda: train(run, ranks, None), None)
    return bool(left)


def _print_scripts(wanted: submission.Requests, stages: list[str], json: bool) -> None:
    scripts, after = {}, None
    for stage, request in wanted.items():
        scripts[stage] = script(replace(request, after=after))
        after = f"{stage.upper()}_JOB_ID"
    if json:
        print_json({"stages": stages, "scripts": scripts})
    elif not scripts:
        out.print(f"Without a slurm section, this machine would run: {', '.join(stages)}.")
    else:
        for name, text in scripts.items():
            print(f"\n# ---- the {name} job ----\n{text}")


def _quoted(run: RunFolder) -> str:
    return shlex.quote(str(run.path))
