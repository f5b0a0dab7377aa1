import shlex
from typing import Annotated, NoReturn

import typer

from launcher.api import progress
from launcher.api.workflows import submit as workflow
from launcher.cli.console import err, out, print_json
from launcher.cli.options import ConfigFile, Extend, Json, Overrides, Restart, Wait
from launcher.cli.reporter import CommandReporter
from launcher.cli.status import conclude
from launcher.sweeps.loading import load_trials


def submit(
    config: ConfigFile,
    overrides: Overrides = None,
    wait: Wait = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check, print the batch scripts, and start nothing.")
    ] = False,
    restart: Restart = False,
    extend: Extend = False,
    json: Json = False,
) -> None:
    if sweep := load_trials(config, overrides or (), extend):
        from launcher.cli.sweep import submit_sweep

        _print_scripts(submit_sweep(sweep, wait, dry_run, restart, json), json)
        return
    reporter = CommandReporter(json)
    submitted = workflow.submit(
        config, overrides or (), reporter, restart=restart, extend=extend, dry_run=dry_run
    )
    if isinstance(submitted, workflow.DryRun):
        _print_scripts(submitted, json)
        return
    follow(submitted, (wait or not submitted.on_slurm) and not dry_run, reporter, json)


def follow(
    submitted: workflow.Submitted, wait: bool, reporter: CommandReporter, json: bool
) -> NoReturn:
    now, path = submitted.status, shlex.quote(submitted.status.run)
    if now.active and wait:
        try:
            now = progress.wait(submitted.run, reporter)
        except KeyboardInterrupt:
            err.print(f"The run goes on. To end it: python -m launcher cancel {path}")
            raise typer.Exit(1) from None
    elif now.active:
        err.print(f"Follow it with: python -m launcher status {path}")
    conclude(now, json)


def _print_scripts(plan: workflow.DryRun, json: bool) -> None:
    if json:
        print_json({"stages": plan.stages, "scripts": plan.scripts})
    elif not plan.scripts:
        out.print(f"Without a slurm section, this machine would run: {', '.join(plan.stages)}.")
    else:
        for name, text in plan.scripts.items():
            print(f"\n# ---- the {name} job ----\n{text}")
