from pathlib import Path
from typing import Annotated

import typer

from launcher import install
from launcher.cli.console import out, print_json, warn
from launcher.cli.options import Json, RunPath
from launcher.evaluation.results import quoted_files
from launcher.runs import seal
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
    seal.require_free(target)
    install.require("The report", needed=("matplotlib",))
    from launcher.report.page import render

    if kept := seal.write(target, render(run), quoted_files(run)):
        warn(f"The earlier page may have been edited, so it is kept as {kept}.")
    if json:
        print_json({"report": target})
    else:
        out.print(str(target))
