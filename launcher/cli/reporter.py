"""How a command shows what its workflow reports."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from launcher.api.reporting import Activity, PlainReporter, ShowProgress
from launcher.cli.console import err, warn

if TYPE_CHECKING:
    from launcher.checks.report import CheckReport


@dataclass(frozen=True)
class CommandReporter:
    json: bool
    quiet: bool = False
    """Show no progress."""

    def say(self, text: str) -> None:
        err.print(text)

    def warn(self, text: str) -> None:
        warn(text)

    def show_plan(self, report: "CheckReport") -> None:
        from launcher.cli import check

        if self.json:
            for warning in report.warnings:
                warn(warning)
        else:
            check.show(report, brief=True)

    def progress(self) -> AbstractContextManager[ShowProgress]:
        """A bar on a terminal, and elsewhere a line now and then."""
        if err.is_terminal and not self.quiet:
            return _bar()
        return PlainReporter(self.quiet).progress()


@contextmanager
def _bar() -> Iterator[ShowProgress]:
    from rich.progress import BarColumn, Progress, TextColumn

    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=24),
        TextColumn("{task.fields[figures]}", markup=False),
        console=err,
        transient=True,
        refresh_per_second=4,
        redirect_stdout=False,
    )
    task = bar.add_task("starting", total=None, figures="")

    def show(now: Activity) -> None:
        bar.update(task, description=now.doing, figures=now.figures, completed=now.step)
        bar.tasks[0].total = now.steps  # update() cannot go back to a bar without an end

    with bar:
        yield show
