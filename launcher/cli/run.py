from typing import Annotated

import typer

from launcher.api.workflows import allocation
from launcher.cli.options import ConfigFile, Extend, Json, Overrides, Restart
from launcher.cli.reporter import CommandReporter
from launcher.cli.status import conclude, show


def run(
    config: ConfigFile,
    overrides: Overrides = None,
    chain: Annotated[
        bool, typer.Option("--chain", help="Queue the merge as a CPU job that follows this one.")
    ] = False,
    restart: Restart = False,
    extend: Extend = False,
    json: Json = False,
) -> None:
    ended = allocation.run(config, overrides or (), chain, restart, CommandReporter(json), extend)
    if not ended:
        return
    now, unfinished = ended
    if unfinished:  # Exit code 0 would release the jobs that depend on this one.
        show(now, json)
        raise typer.Exit(1)
    conclude(now, json)
