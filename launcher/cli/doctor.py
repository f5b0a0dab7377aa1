from pathlib import Path
from typing import Annotated

import typer

from launcher.api.workflows import doctor as workflow
from launcher.cli.console import err, out, print_json, printable
from launcher.cli.options import Json, Overrides
from launcher.config.fields import parse_duration
from launcher.doctor.report import Diagnosis, Report, listed
from launcher.errors import InputError

_STYLES = {"ok": "green", "warning": "yellow", "failed": "red", "not_run": "dim"}


def doctor(
    config: Annotated[
        str | None,
        typer.Argument(
            metavar="[CONFIG]", help="A run's or a site's YAML file. Without one: this machine."
        ),
    ] = None,
    overrides: Overrides = None,
    queue_timeout: Annotated[
        str, typer.Option(metavar="DURATION", help="How long the job may wait in the queue.")
    ] = "1h",
    json: Json = False,
) -> None:
    try:
        patience = parse_duration(queue_timeout)
    except ValueError as error:
        raise InputError(f"--queue-timeout: {error}.") from None
    overrides = overrides or []
    if config and "=" in config and not Path(config).is_file():
        overrides, config = [config, *overrides], None
    console = err if json else out

    def show(check: Diagnosis) -> None:
        console.print(check.status.replace("_", " ").ljust(9), style=_STYLES[check.status], end="")
        console.print(f"{check.name:<12}{printable(' '.join(check.message.split()))}")
        if check.fix:
            console.print(f"{'':<9}{'fix:':<12}{check.fix}")

    source = Path(config) if config else None
    report = workflow.doctor(source, overrides, patience, err.print, show)
    console.print(f"\n{_conclusion(report)}")
    if json:
        print_json(report.model_dump(mode="json"))
    if not report.ok:
        raise typer.Exit(1)


def _conclusion(report: Report) -> str:
    where = "on this machine" if report.request is None else "on this cluster"
    if report.ok:
        return f"A run would work {where}."
    failures = listed((check.name for check in report.checks if check.status == "failed"), 9)
    logs = f" The logs are in {report.logs}." if report.logs else ""
    return f"A run may not work {where}, because {failures} failed.{logs}"
