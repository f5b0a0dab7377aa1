from pathlib import Path
from typing import Annotated

import typer

from launcher import install
from launcher.api.workflows.compare import compare
from launcher.cli.console import out, print_json, warn
from launcher.cli.options import Json
from launcher.errors import InputError
from launcher.evaluation.results import quoted_files
from launcher.experiments.finding import is_run
from launcher.runs import seal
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
    figures: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Also save each chart there, as PDF and as CSV."),
    ] = None,
    json: Json = False,
) -> None:
    only = paths[0].resolve() if len(paths) == 1 else None
    run = run_at(only) if only and (is_run(only) or Series(only).exists()) else None
    if run and metric:
        raise InputError(f"--metric: ranks several runs, but {paths[0]} is one. Leave it out.")
    comparison = None if run else compare(paths, metric)
    target = (output or (paths[0] if only else Path()) / "report.html").absolute()
    seal.require_free(target)
    install.require("The report", needed=("matplotlib",))
    from launcher.report import figures as files
    from launcher.report import many, page

    if figures := figures and figures.expanduser().resolve():
        if target.resolve().is_relative_to(figures):
            raise InputError(f"--figures: the page is written to {figures}. Name another folder.")
        files.replaced_files(figures)
    if comparison:
        sweep = SweepFolder(only) if only and SweepFolder(only).exists() else None
        text, charts = many.render(comparison, sweep)
    else:
        assert run
        text, charts = page.render(run)
    kept = seal.write(target, text, quoted_files(run) if run else ())
    if figures:
        files.save(charts, figures)
    if kept:
        warn(f"The earlier page may have been edited, so it is kept as {kept}.")
    if json:
        print_json({"report": target} | ({"figures": figures} if figures else {}))
    else:
        out.print("\n".join(map(str, filter(None, [target, figures]))))
