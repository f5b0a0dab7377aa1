from pathlib import Path
from typing import Annotated

import typer

from launcher import install
from launcher.cli.console import out, print_json, warn
from launcher.cli.options import Json
from launcher.errors import InputError
from launcher.evaluation.results import quoted_files
from launcher.experiments.finding import is_run, require_runs
from launcher.runs import seal
from launcher.runs.folder import RunFolder
from launcher.runs.sweep import SweepFolder
from launcher.series.folder import Series, run_at


def report(
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="PATH...", help="A run or a series; or a sweep, several runs or their folder."
        ),
    ],
    output: Annotated[
        Path | None,
        typer.Option(
            help="The file to write. By default PATH/report.html, or for several paths report.html."
        ),
    ] = None,
    metric: Annotated[
        str | None,
        typer.Option(help="The held-out figure to rank several runs by, as for `compare`."),
    ] = None,
    json: Json = False,
) -> None:
    only = paths[0].resolve() if len(paths) == 1 else None
    sweep = SweepFolder(only) if only and SweepFolder(only).exists() else None
    runs = sweep.runs() if sweep else _several(paths)
    run = None if runs else run_at(paths[0].resolve())
    if run and metric:
        raise InputError(f"--metric: ranks several runs, but {paths[0]} is one. Leave it out.")
    target = (output or (paths[0] if only else Path()) / "report.html").absolute()
    seal.require_free(target)
    install.require("The report", needed=("matplotlib",))
    from launcher.report import many, page

    if run:
        kept = seal.write(target, page.render(run), quoted_files(run))
    else:
        kept = seal.write(target, many.render(runs, sweep, metric))
    if kept:
        warn(f"The earlier page may have been edited, so it is kept as {kept}.")
    if json:
        print_json({"report": target})
    else:
        out.print(str(target))


def _several(paths: list[Path]) -> list[RunFolder]:
    """None for one run or series, which has a page of its own."""
    first = paths[0].resolve()
    if len(paths) == 1 and (is_run(first) or Series(first).exists()):
        return []
    return require_runs(paths)
