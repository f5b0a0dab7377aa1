import sys
from pathlib import Path
from typing import Annotated

import typer

from launcher.api.workflows import clean as workflow
from launcher.cleaning.items import Cleaning
from launcher.cli import columns
from launcher.cli.console import err, out, print_json, warnings_to_stderr
from launcher.cli.options import Json
from launcher.config.fields import format_size
from launcher.experiments.table import TextTable


def clean(
    paths: Annotated[
        list[Path],
        typer.Argument(metavar="PATH...", help="Runs, sweeps, folders of them, or a token cache."),
    ],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Delete without asking.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="KIND", help="checkpoints, merged or cache. It may be repeated."),
    ] = None,
    unfinished: Annotated[
        bool,
        typer.Option(
            "--unfinished",
            help="Also delete the checkpoints of stopped or failed runs that you name, and of a "
            "named sweep's trials. They then start from step 0.",
        ),
    ] = False,
    unused_days: Annotated[
        float, typer.Option(metavar="DAYS", help="How long a cache entry must have been unused.")
    ] = workflow.UNUSED_DAYS,
    json: Json = False,
) -> None:
    with warnings_to_stderr():
        cleaner = workflow.cleaner(paths, only or [], unfinished, unused_days)
        found = cleaner.look()
        going = found.going
        if not json:
            _show(found)
        if agreed := bool(going) and not dry_run and (yes or (not json and _agrees())):
            cleaner.free(found)
    if json:
        print_json(found.model_dump(mode="json"))
    elif agreed:
        for item in going:
            if item.kept:
                out.print(f"{_name(item.path)} stays after all: {item.kept}")
        out.print(f"Freed {format_size(found.freed_bytes)}.")
    elif going:
        out.print("Nothing was deleted." + " To delete it, add --yes." * (not yes))
    for error in found.errors:
        err.print(f"error: {error}", style="red")
    raise typer.Exit(1 if found.errors else 0)


def _agrees() -> bool:
    """A script is never asked, and so deletes nothing unless it says --yes."""
    if not (sys.stdin and sys.stdin.isatty() and sys.stdout.isatty()):
        return False
    return typer.confirm("Delete it?")


def _show(found: Cleaning) -> None:
    rows = [
        [
            format_size(item.bytes),
            item.kind,
            _name(item.path),
            f"stays: {item.kept}" if item.kept else "can go",
        ]
        for item in found.items
    ]
    if rows:
        columns.show(TextTable(["size", "kind", "path", "verdict"], rows))
        out.print()
    if count := len(found.run_bytes):
        whole = "The run takes" if count == 1 else f"The {count:,} runs take"
        out.print(f"{whole} {format_size(sum(found.run_bytes.values()))}.", end=" ")
    out.print(f"{format_size(found.freeable_bytes) if found.going else 'Nothing'} can go.")
    if any(item.kind == "checkpoints" for item in found.going):
        out.print("A run without its checkpoints cannot be extended.")
    if any(item.kind == "merged" for item in found.going):
        out.print("`launcher merge RUN` writes a merged model again.")


def _name(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
