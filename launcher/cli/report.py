from pathlib import Path
from typing import Annotated

import typer

from launcher import atomic
from launcher.cli.console import out, print_json
from launcher.cli.options import Json, RunPath
from launcher.errors import InputError
from launcher.series.folder import run_at


def report(
    path: RunPath,
    output: Annotated[
        Path | None, typer.Option(help="The file to write. By default RUN/report.html.")
    ] = None,
    json: Json = False,
) -> None:
    run = run_at(path.resolve())
    target = (output or path / "report.html").absolute()
    if target.is_dir():
        raise InputError(f"--output: {target} is a folder. Name the file to write.")
    from launcher.report.page import render

    atomic.write_text(target, render(run))
    if json:
        print_json({"report": target})
    else:
        out.print(str(target))
