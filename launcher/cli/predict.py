from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from launcher.api.workflows import predict as workflow
from launcher.cli.console import out, print_json
from launcher.cli.options import Json, MaxNewTokens, Overrides, Seed, Temperature, TopP, TrainedPath
from launcher.cli.reporter import CommandReporter
from launcher.inference.predictor import Decoding

_USUAL = Decoding()


def predict(
    path: TrainedPath,
    rows: Annotated[str, typer.Argument(metavar="ROWS", help="A file, a glob or a folder.")],
    output: Annotated[Path, typer.Option(metavar="FILE", help="The JSON Lines file to write.")],
    overrides: Overrides = None,
    max_new_tokens: MaxNewTokens = _USUAL.max_new_tokens,
    temperature: Temperature = _USUAL.temperature,
    top_p: TopP = _USUAL.top_p,
    seed: Seed = _USUAL.seed,
    batch_size: Annotated[int, typer.Option(help="The most rows at a time.")] = _USUAL.batch_size,
    column: Annotated[str, typer.Option(help="The name of the added column.")] = "prediction",
    replace: Annotated[bool, typer.Option("--replace", help="Overwrite the output.")] = False,
    wait: Annotated[bool, typer.Option(help="Follow a job to its end.")] = True,
    json: Json = False,
) -> None:
    given = {"max_new_tokens": max_new_tokens, "temperature": temperature, "top_p": top_p}
    decoding = given | {"seed": seed, "batch_size": batch_size}
    done = workflow.predict(
        path,
        rows,
        output,
        overrides or (),
        decoding,
        CommandReporter(json),
        column=column,
        replace=replace,
        wait=wait,
    )
    if json:
        print_json(asdict(done))
    elif done.job:
        out.print(f"Queued as job {done.job}. Give the command again to follow it.")
    else:
        out.print(
            f"{'Already done:' if done.skipped else 'Wrote'} {done.rows:,} rows in {done.output}"
        )
