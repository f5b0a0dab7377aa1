from pathlib import Path
from typing import Annotated

import typer

from launcher import atomic
from launcher.cli.console import out, print_json
from launcher.cli.options import Json
from launcher.errors import InputError
from launcher.runs.folder import RunFolder
from launcher.series.folder import Series


def report(
    path: Annotated[
        Path, typer.Argument(metavar="RUN", help="A run folder, or a series for its newest run.")
    ],
    output: Annotated[
        Path | None, typer.Option(help="The file to write. By default RUN/report.html.")
    ] = None,
    json: Json = False,
) -> None:
    """Write one self-contained HTML page on a run or a series."""
    run = next(Series(path.resolve()).newest_first(), None) or RunFolder.open(path.resolve())
    target = (output or path / "report.html").absolute()
    if target.is_dir():
        raise InputError(f"--output: {target} is a folder. Name the file to write.")
    from launcher.report.page import render

    atomic.write_text(target, render(run))
    if json:
        print_json({"report": target})
    else:
        out.print(str(target))
