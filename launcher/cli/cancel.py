from typing import Annotated

import typer

from launcher.cli.console import err
from launcher.cli.options import Json, RunPath
from launcher.cli.status import show
from launcher.runs.sweep import SweepFolder
from launcher.series.folder import run_at
from launcher.stages import cancelling


def cancel(
    run: RunPath,
    force: Annotated[
        bool, typer.Option("--force", help="End the run though its job is out of reach.")
    ] = False,
    json: Json = False,
) -> None:
    if (sweep := SweepFolder(run.absolute())).exists():
        return _cancel_sweep(sweep, force, json)
    now = cancelling.cancel(run_at(run), force=force)
    if now.active:
        err.print("The run has been asked to stop, and is still finishing what it was doing.")
    show(now, json)


def _cancel_sweep(sweep: SweepFolder, force: bool, json: bool) -> None:
    from launcher.cli.sweep import show
    from launcher.sweeps.slurm import control
    from launcher.sweeps.status import sweep_status

    control.cancel(sweep.path, force)
    if (now := sweep_status(sweep)).active:
        err.print("The sweep has been asked to stop, and is still finishing what it was doing.")
    show(now, json)
