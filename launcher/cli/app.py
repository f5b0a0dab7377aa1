"""The commands, and the exit codes: 0 done, 1 failed or stopped, 2 wrong input."""

import errno
import sys
from importlib import import_module

import typer

from launcher import imports
from launcher.cli.console import err, print_json, warned
from launcher.errors import InputError, RunError, is_out_of_room

COMMANDS = {
    "submit": "Check a run, then queue it on Slurm or carry it out here. Given again, it continues "
    "it.",
    "check": "Check a run without starting it, and show its plan.",
    "prepare": "Check and tokenize all rows here and now, and show the exact counts.",
    "run": "Carry out a run in your own allocation, or as the program of torchrun or accelerate.",
    "status": "Show where a run or a series stands, or list the runs in a folder.",
    "logs": "Print a run's logs: every stage and attempt.",
    "cancel": "Stop a run and take its jobs from the queue. `submit` continues it later.",
    "merge": "Merge adapters into their base model, and check the result.",
    "evaluate": "Score the base, the current model and a run's on the same held-out rows.",
    "report": "Write one self-contained HTML page on a run or a series.",
    "retrain": "Train anew if the data, config or base has changed, and promote the model if it is "
    "good.",
    "rollback": "Make the model before the current one current again.",
    "schedule": "Print, install or remove the crontab entry that calls `retrain`.",
    "partition": "Split a data set into the clients of a federated run.",
}
"""Each is the function of its name, in the module of its name."""


def _app(arguments: list[str]) -> typer.Typer:
    """Imports are most of a quick command's time, so only the one that is called is loaded."""
    app = typer.Typer(
        help="LoRA fine-tuning on Slurm from one YAML file, with checked results.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    called = next((word for word in arguments if word in COMMANDS), None)
    for name, text in COMMANDS.items():
        if name == called:
            with imports.quickly():
                module = import_module(f"launcher.cli.{name}")
            app.command(name, help=text)(getattr(module, name))
        else:
            app.command(name, help=text)(lambda: None)
    return app


def _explained(error: RunError | OSError) -> str:
    if not (isinstance(error, OSError) and error.strerror):
        return str(error)
    text = f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    if is_out_of_room(error):
        return f"{text} Free some space, and give the same command again."
    if error.errno == errno.EROFS:
        return f"{text} Give this command on a machine that can write there."
    return text


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    warned.clear()
    try:
        _app(arguments)(arguments, prog_name="python -m launcher")
    except (InputError, RunError, OSError) as error:
        problems = error.problems if isinstance(error, InputError) else (_explained(error),)
        for problem in problems:
            err.print(f"error: {problem}", style="red")
        if "--json" in arguments:
            print_json({"errors": problems})
        sys.exit(2 if isinstance(error, InputError) else 1)
