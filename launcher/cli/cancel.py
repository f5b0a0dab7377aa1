from typing import Annotated

import typer

from launcher.cli.console import err
from launcher.cli.options import Json, RunPath
from launcher.cli.status import show
from launcher.series.folder import run_at
from launcher.stages import cancelling


def cancel(
    run: RunPath,
    force: Annotated[
        bool, typer.Option("--force", help="End the run though its job is out of reach.")
    ] = False,
    json: Json = False,
) -> None:
    now = cancelling.cancel(run_at(run), force=force)
    if now.active:
        err.print("The run has been asked to stop, and is still finishing what it was doing.")
    show(now, json)
