from pathlib import Path
from typing import Annotated

import typer
from rich.table import Table

from launcher.api.workflows import evaluate as workflow
from launcher.cli.console import out, print_json
from launcher.cli.options import Json, Overrides
from launcher.cli.reporter import CommandReporter
from launcher.runs.metrics import in_words


def evaluate(
    path: Annotated[
        Path,
        typer.Argument(
            metavar="RUN", help="A run, a series, or a run's checkpoint, round or client."
        ),
    ],
    overrides: Overrides = None,
    against: Annotated[
        Path | None,
        typer.Option(metavar="RUN", help="The current model. In a series, by default its own."),
    ] = None,
    json: Json = False,
) -> None:
    evaluation = workflow.evaluate(path, overrides or (), against, CommandReporter(json))
    if json:
        print_json(evaluation.model_dump(mode="json"))
        return
    table = Table("", *evaluation.metrics, box=None, pad_edge=False)
    for name in evaluation.names:
        figures = (own.get(name) for own in evaluation.metrics.values())
        table.add_row(name, *("" if value is None else in_words(name, value) for value in figures))
    out.print(table)
    out.print(evaluation.basis)
