import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from launcher.api.workflows import init as workflow
from launcher.cli.console import out, print_json, printable, warn
from launcher.cli.options import Json

_FATES = {"carried": "Carried over", "needless": "Needless here", "lost": "Lost"}


def init(
    data: Annotated[
        str | None, typer.Argument(metavar="[DATA]", help="A file, glob, folder or hub dataset.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="The base model: a folder, or its name on the hub.")
    ] = None,
    task: Annotated[
        str | None, typer.Option(help="The task.type, where the rows and the model do not tell.")
    ] = None,
    source: Annotated[
        Path | None, typer.Option("--from", help="An axolotl or LLaMA-Factory config to import.")
    ] = None,
    gpus: Annotated[
        int | None, typer.Option(help="How many GPUs the run has; with --from, how many it had.")
    ] = None,
    output: Annotated[Path, typer.Option(help="The file to write.")] = Path("run.yaml"),
    json: Json = False,
) -> None:
    written = workflow.init(data, model, source, gpus, output, task)
    if json:
        print_json(written.public())
        return
    if not source:
        out.print(written.text)
    for fate, title in _FATES.items():
        if own := written.draft.with_fate(fate):
            lines = (f"  {one}" for one in own)
            out.print(f"{title}:", *map(printable, lines), "", sep="\n")
    for note in written.draft.notes:
        out.print(printable(note))
    for todo in written.todo:
        warn(printable(todo))
    name = printable(shlex.quote(os.fspath(output)))
    first = "Look at its lines marked TODO, then give" if written.todo else "Next, give"
    out.print(f"Wrote {name}. {first} `launcher check {name}`.")
