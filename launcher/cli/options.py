"""Arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="The run's YAML file.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY.PATH=VALUE]...", help="Settings that replace the file's."),
]
RunPath = Annotated[
    Path, typer.Argument(metavar="RUN", help="A run folder, or a series for its newest run.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Wait = Annotated[
    bool, typer.Option("--wait", help="Follow the jobs to their end, and exit with the result.")
]
Extend = Annotated[
    bool, typer.Option("--extend", help="Let the run's length change, and train it further.")
]
Restart = Annotated[
    bool, typer.Option("--restart", help="Set the folder's earlier run aside and start afresh.")
]
TrainedPath = Annotated[
    Path,
    typer.Argument(
        metavar="RUN", help="A run or its checkpoint, a series for its current model, or a sweep."
    ),
]
MaxNewTokens = Annotated[int, typer.Option(help="The most tokens in an answer.")]
Temperature = Annotated[float, typer.Option(help="Sample at this temperature. 0 is greedy.")]
TopP = Annotated[float, typer.Option(help="Sample from the likeliest tokens with this total.")]
Seed = Annotated[int, typer.Option(help="The seed of the samples.")]
