from pathlib import Path
from typing import Annotated

import typer

from launcher.api.workflows import compare as workflow
from launcher.cli import columns
from launcher.cli.console import out, print_json, warn, warnings_to_stderr
from launcher.cli.options import Json
from launcher.experiments import table


def compare(
    paths: Annotated[
        list[Path], typer.Argument(metavar="PATH...", help="Runs, sweeps, or folders of them.")
    ],
    metric: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="The held-out metric to rank by: the loss, or a sweep's own."
        ),
    ] = None,
    json: Json = False,
) -> None:
    with warnings_to_stderr():
        found = workflow.compare(paths, metric)
    if json:
        print_json(found.model_dump(mode="json"))
    else:
        columns.show(table.of_runs(found))
        more = table.of_seeds(found), table.of_rounds(found, 11), table.of_clients(found)
        for one in (one for one in more if one.rows):
            out.print()
            columns.show(one)
        best = "highest" if found.higher_is_better else "lowest"
        out.print(f"\n{table.total(len(found.runs), found.gpu_hours)}", end=" ")
        out.print(f"The {best} {found.metric} is first.")
    for warning in found.warnings:
        warn(warning)
