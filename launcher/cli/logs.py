import re
import shutil
import sys
from pathlib import Path
from typing import Annotated

import typer

from launcher.cli.console import err
from launcher.cli.options import RunPath
from launcher.runs import logs as stored
from launcher.runs.folder import RunFolder
from launcher.runs.sweep import SweepFolder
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
    sweep, printer = SweepFolder(run.absolute()), _Printer()
    if sweep.exists():
        from launcher.api import sweep as sweeps
        from launcher.api.reporting import PlainReporter

        def show() -> None:
            printer.print(_of_sweep(sweep, rank, all_ranks), sweep.path)

        if follow:
            sweeps.follow(sweep, PlainReporter(quiet=True), meanwhile=show)
        show()
    else:
        folder = run_at(run)
        watch = Watch(folder) if follow else None
        while True:
            active = watch and watch.look().active
            printer.print(_of_run(folder, {0}, rank, all_ranks), folder.logs)
            if not (watch and active):
                break
            watch.sleep()
    if not printer.printed:
        err.print("Nothing has been logged yet.")


def _of_run(run: RunFolder, usual: set[int], rank: int | None, all_ranks: bool) -> list[Path]:
    faults = [attempt.fault for attempt in run.record("train").attempts if attempt.fault]
    failed = {fault.rank or 0 for fault in faults if usual or fault.kind != "stop"}
    return stored.files(run, None if all_ranks else usual | failed if rank is None else {rank})


def _of_sweep(sweep: SweepFolder, rank: int | None, all_ranks: bool) -> list[Path]:
    """Its jobs' logs, and its trials' without the steps of those that have not failed."""
    jobs = sorted(
        sweep.logs.glob("job-*.log"), key=lambda path: list(map(int, re.findall(r"\d+", path.name)))
    )
    trials = filter(RunFolder.exists, sweep.runs())
    return [*jobs, *(path for run in trials for path in _of_run(run, set(), rank, all_ranks))]


class _Printer:
    """Prints what files have gained since it last saw them."""

    def __init__(self) -> None:
        self.printed: dict[Path, int] = {}
        self._last: Path | None = None

    def print(self, paths: list[Path], root: Path) -> None:
        for path in paths:
            if path.stat().st_size > self.printed.get(path, 0):
                if path != self._last:
                    print(f"==> {path.relative_to(root)} <==", flush=True)
                with path.open("rb") as file:
                    file.seek(self.printed.get(path, 0))
                    shutil.copyfileobj(file, sys.stdout.buffer)
                    self.printed[path], self._last = file.tell(), path
                sys.stdout.flush()
