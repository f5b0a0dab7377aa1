"""`launcher.predict`, `launcher.export` and `launcher.push`."""

import os
from collections.abc import Mapping
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from launcher.api import isolated
from launcher.api.arguments import PathLike, converted
from launcher.api.reporting import PlainReporter
from launcher.api.results import ExportResult, PredictionResult, PushResult
from launcher.errors import as_run_errors


@as_run_errors()
def predict(
    run: PathLike,
    rows: PathLike,
    output: PathLike,
    overrides: Mapping[str, Any] | None = None,
    *,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    batch_size: int | None = None,
    column: str = "prediction",
    replace: bool = False,
    wait: bool = True,
    quiet: bool = False,
) -> PredictionResult:
    """Write each row again, with its answer, embedding or score. Call it again to resume.

    The keywords are the options of the `predict` command.
    """
    decoding = {"max_new_tokens": max_new_tokens, "temperature": temperature, "top_p": top_p}
    decoding |= {"seed": seed, "batch_size": batch_size}
    with converted({}, overrides) as (_, layers):
        given = Path(run), os.fspath(rows), Path(output), layers, decoding
        work = partial(_workflow, "predict", *given, column=column, replace=replace, wait=wait)
        result: PredictionResult = isolated.call(work, "predicting", PlainReporter(quiet))
    return result


@as_run_errors()
def export(
    run: PathLike,
    format: str,
    output: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    replace: bool = False,
    quiet: bool = False,
    **options: Any,
) -> ExportResult:
    """Write a run's model for a server, and check it. Raises RunError if the check fails.

    `options` are the other keys of a config's `export` section, such as `quantize`.
    """
    with converted({}, overrides) as (_, layers):
        given = Path(run), options | {"format": format}, Path(output) if output else None
        work = partial(_workflow, "export", *given, replace, layers)
        result: ExportResult = isolated.call(work, "exporting", PlainReporter(quiet))
    return result


@as_run_errors()
def push(
    run: PathLike,
    repository: str,
    *,
    public: bool = False,
    base: str | None = None,
    replace: bool = False,
    dry_run: bool = False,
    quiet: bool = False,
) -> PushResult:
    """Upload a run's adapter to the hub, or its `merged` folder or an export if that is given."""
    options = {"public": public, "base": base, "replace": replace, "dry_run": dry_run}
    work = partial(_workflow, "push", Path(run), repository, **options)
    result: PushResult = isolated.call(work, "uploading", PlainReporter(quiet))
    return result


def _workflow(name: str, *arguments: Any, **options: Any) -> Any:
    """This runs in the child process, which alone imports it."""
    workflow = getattr(import_module(f"launcher.api.workflows.{name}"), name)
    return workflow(*arguments, PlainReporter(), **options)
