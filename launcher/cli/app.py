"""The command line, and its exit codes: 0 done, 1 failed or stopped, 2 wrong input."""

import sys
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from launcher import imports, install
from launcher.cli.commands import COMMANDS, GROUPS
from launcher.cli.console import err, print_json, warned
from launcher.errors import InputError, RunError, explained
from launcher.version import __version__


class _GroupedCommands(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, COMMANDS))
        for title, group in GROUPS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(width), group[name].summary) for name in group])


def _print_version(asked: bool) -> None:
    if asked:
        print(f"launcher {__version__}")
        raise typer.Exit


def _global_options(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_print_version, is_eager=True),
    ] = False,
) -> None:
    """LoRA fine-tuning on Slurm from one YAML file, with checked results."""


def _app(arguments: list[str], program: str) -> typer.Typer:
    """Imports are most of a quick command's time, so only the one that is called is loaded."""
    app = typer.Typer(
        cls=_GroupedCommands,
        callback=_global_options,
        epilog=f"`{program} COMMAND --help` shows a command's options, with an example.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    called = next((word for word in arguments if word in COMMANDS), None)
    for name, text in COMMANDS.items():
        examples = (f"  {program} {name} {example}" for example in text.examples)
        add = app.command(
            name,
            help=f"{text.summary}\n\n{text.details}",
            epilog="\n".join(["\b", "Example:", *examples]),  # \b keeps the lines as they are.
        )
        if name == called:
            with imports.quickly():
                module = import_module(f"launcher.cli.{name}")
            add(getattr(module, name))
        else:
            add(lambda: None)
    return app


def main(arguments: list[str] | None = None, program: str = "python -m launcher") -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    warned.clear()
    try:
        with install.advising():
            _app(arguments, program)(arguments, prog_name=program)
    except (InputError, RunError, OSError) as error:
        problems = error.problems if isinstance(error, InputError) else (explained(error),)
        for problem in problems:
            err.print(f"error: {problem}", style="red")
        if "--json" in arguments:
            print_json({"errors": problems})
        sys.exit(2 if isinstance(error, InputError) else 1)
