from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from launcher.api.workflows import push as workflow
from launcher.cli.console import out, print_json
from launcher.cli.options import Json
from launcher.cli.reporter import CommandReporter


def push(
    path: Annotated[
        Path,
        typer.Argument(metavar="RUN", help="A run for its adapter, RUN/merged, or an export."),
    ],
    repository: Annotated[str, typer.Argument(metavar="REPO", help="Such as owner/name.")],
    public: Annotated[bool, typer.Option("--public", help="Let everyone have it.")] = False,
    base: Annotated[
        str | None, typer.Option(help="The name on the hub of a base that is a folder here.")
    ] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Delete another model's files from the repository.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list the files.")] = False,
    json: Json = False,
) -> None:
    reporter = CommandReporter(json)
    done = workflow.push(
        path, repository, reporter, public=public, base=base, replace=replace, dry_run=dry_run
    )
    if json:
        print_json(asdict(done))
    elif done.commit:
        out.print(f"Uploaded to the {'private' if done.private else 'public'} {done.commit}")
    else:
        out.print(f"Would upload, from {done.folder}:", *done.files, sep="\n  ")
