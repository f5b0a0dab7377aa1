from pathlib import Path
from typing import Annotated, Any

import typer

from launcher.api.workflows import export as workflow
from launcher.cli.console import out, print_json
from launcher.cli.options import Json, Overrides
from launcher.cli.reporter import CommandReporter
from launcher.config.export import ExportConfig


def _option(field: str, *names: str) -> Any:
    return typer.Option(*names, help=ExportConfig.model_fields[field].description)


def export(
    path: Annotated[
        Path,
        typer.Argument(metavar="RUN", help="A run, a series for its current model, or a sweep."),
    ],
    format: Annotated[str, _option("format")],
    overrides: Overrides = None,
    quantize: Annotated[str | None, _option("quantize")] = None,
    adapter: Annotated[bool, _option("adapter", "--adapter")] = False,
    output: Annotated[
        Path | None, typer.Option(metavar="DIR", help="By default a folder in RUN/export.")
    ] = None,
    llama_cpp: Annotated[Path | None, _option("llama_cpp")] = None,
    check: Annotated[bool, _option("check")] = True,
    prompts: Annotated[int | None, _option("prompts")] = None,
    min_retained: Annotated[float | None, _option("min_retained")] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Write it anew, once the new one is checked.")
    ] = False,
    as_json: Json = False,
) -> None:
    options: dict[str, Any] = {
        "format": format,
        "quantize": quantize,
        "adapter": adapter,
        "llama_cpp": llama_cpp,
    }
    options |= {"check": check, "prompts": prompts, "min_retained": min_retained}
    done = workflow.export(
        path, options, output, replace, overrides or (), CommandReporter(as_json)
    )
    if as_json:
        print_json(
            {"state": "completed", "output": done.output, "skipped": done.skipped} | done.report
        )
    else:
        out.print(done.summary)
