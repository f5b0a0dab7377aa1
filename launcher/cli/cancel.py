from launcher.cli.console import err
from launcher.cli.options import Json, RunPath
from launcher.cli.status import show
from launcher.runs.folder import RunFolder
from launcher.stages import cancelling


def cancel(run: RunPath, json: Json = False) -> None:
    """Stop a run and take its jobs from the queue. `submit` continues it later."""
    now = cancelling.cancel(RunFolder.open(run))
    if now.active:
        err.print("The run is told to stop, and is still finishing what it was doing.")
    show(now, json)
