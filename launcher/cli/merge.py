from pathlib import Path
from typing import Annotated, Any

import typer

from launcher.api.workflows import merge as workflow
from launcher.cli.console import out, print_json
from launcher.cli.options import Json
from launcher.cli.reporter import CommandReporter
from launcher.config.merge import MergeConfig


def _option(field: str) -> Any:
    return typer.Option(
        f"--{field.replace('_', '-')}", help=MergeConfig.model_fields[field].description
    )


def merge(
    adapters: Annotated[
        list[str],
        typer.Argument(
            metavar="ADAPTER...", help="PEFT folders, hub names, run folders or their checkpoints."
        ),
    ],
    base: Annotated[
        str | None, typer.Option(help="The base model, in place of the one that the adapter names.")
    ] = None,
    revision: Annotated[str | None, typer.Option(help="The base's revision on the hub.")] = None,
    output: Annotated[
        Path | None, typer.Option(help="ADAPTER-merged by default; for a run, RUN/merged.")
    ] = None,
    weight: Annotated[
        list[float] | None, typer.Option(help="A factor on an adapter's update. Give one for each.")
    ] = None,
    dtype: Annotated[str | None, _option("dtype")] = None,
    format: Annotated[str | None, _option("format")] = None,
    max_shard_size: Annotated[str | None, _option("max_shard_size")] = None,
    device: Annotated[str | None, _option("device")] = None,
    compare: Annotated[bool, _option("compare")] = False,
    replace: Annotated[
        bool,
        typer.Option("--replace", help="Replace an earlier merge, once the new one is checked."),
    ] = False,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Let the model's own Python code run.")
    ] = False,
    imports: Annotated[
        list[str] | None,
        typer.Option(
            "--import", metavar="MODULE", help="A module that registers a tuner with PEFT."
        ),
    ] = None,
    config: Annotated[
        Path | None, typer.Option(help="Queue the merge, with the Slurm resources in this file.")
    ] = None,
    wait: Annotated[bool, typer.Option("--wait", help="Follow a queued merge to its end.")] = False,
    as_json: Json = False,
) -> None:
    job = workflow.describe(
        adapters,
        weights=weight,
        base=base,
        revision=revision,
        output=output,
        options={
            "dtype": dtype,
            "format": format,
            "max_shard_size": max_shard_size,
            "device": device,
            "compare": compare,
        },
        replace=replace,
        trust_remote_code=trust_remote_code,
        imports=imports or (),
    )
    done = workflow.merge(job, config, wait, CommandReporter(as_json))
    result = {"state": done.state, "output": done.output}
    if not as_json:
        out.print(done.summary)
    elif done.state == "pending":
        print_json(result | {"job": done.job, "logs": done.logs})
    else:
        notes = {"warnings": done.warnings, "left_behind": done.left_behind}
        print_json(result | {"skipped": done.skipped} | done.report | notes)
