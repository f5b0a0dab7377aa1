"""The commands, and the exit codes: 0 done, 1 failed or stopped, 2 wrong input."""

import sys

import typer

from launcher.cli import (
    cancel,
    check,
    evaluate,
    logs,
    merge,
    partition,
    prepare,
    report,
    retrain,
    rollback,
    run,
    schedule,
    status,
    submit,
)
from launcher.cli.console import err, print_json
from launcher.errors import InputError, RunError

app = typer.Typer(
    help="LoRA fine-tuning on Slurm from one YAML file, with checked results.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(submit.submit)
app.command()(check.check)
app.command()(prepare.prepare)
app.command()(run.run)
app.command()(status.status)
app.command()(logs.logs)
app.command()(cancel.cancel)
app.command()(merge.merge)
app.command()(evaluate.evaluate)
app.command()(report.report)
app.command()(retrain.retrain)
app.command()(rollback.rollback)
app.command()(schedule.schedule)
app.command()(partition.partition)


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        app(arguments, prog_name="python -m launcher")
    except (InputError, RunError, OSError) as error:
        problems = error.problems if isinstance(error, InputError) else (str(error),)
        for problem in problems:
            err.print(f"error: {problem}", style="red")
        if "--json" in arguments:
            print_json({"errors": problems})
        sys.exit(2 if isinstance(error, InputError) else 1)
