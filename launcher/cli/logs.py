import shutil
import sys
from pathlib import Path
from typing import Annotated

import typer

from launcher.cli.console import err
from launcher.cli.options import RunPath
from launcher.runs import logs as stored
from launcher.series.folder import run_at
from launcher.stages.waiting import Watch


def logs(
    run: RunPath,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Go on printing until the run ends.")
    ] = False,
    rank: Annotated[
        int | None, typer.Option(help="Only this rank. By default rank 0, and a rank that failed.")
    ] = None,
    all_ranks: Annotated[bool, typer.Option("--all", help="Every rank.")] = False,
) -> None:
    folder = run_at(run)
    printed: dict[Path, int] = {}
    last, watch = None, Watch(folder) if follow else None
    while True:
        active = watch and watch.look().active
        faults = [attempt.fault for attempt in folder.record("train").attempts if attempt.fault]
        ranks = {0, *(fault.rank or 0 for fault in faults)} if rank is None else {rank}
        for path in stored.files(folder, None if all_ranks else ranks):
            if path.stat().st_size > printed.get(path, 0):
                if path != last:
                    print(f"==> {path.name} <==", flush=True)
                with path.open("rb") as file:
                    file.seek(printed.get(path, 0))
                    shutil.copyfileobj(file, sys.stdout.buffer)
                    printed[path], last = file.tell(), path
                sys.stdout.flush()
        if not (watch and active):
            break
        watch.sleep()
    if not printed:
        err.print("Nothing has been logged yet.")
