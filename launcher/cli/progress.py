"""Showing a run while it goes on."""

import contextlib
import threading
import time
from collections.abc import Iterator

from rich.progress import BarColumn, Progress, TextColumn

from launcher.cli.console import err
from launcher.config.fields import format_duration
from launcher.runs import metrics
from launcher.runs.folder import RunFolder, Setup
from launcher.stages.status import Status, status


class Display:
    """A progress bar on a terminal; elsewhere a line now and then."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._said: tuple[str, str, float] = ("", "", 0.0)
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=24),
            TextColumn("{task.fields[figures]}", markup=False),
            console=err,
            transient=True,
            disable=not err.is_terminal,
            refresh_per_second=4,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("starting", total=None, figures="")

    @contextlib.contextmanager
    def shown(self) -> Iterator["Display"]:
        with self._bar if err.is_terminal else contextlib.nullcontext():
            yield self

    def update(self, doing: str, training: bool) -> None:
        now = metrics.progress(self._run.metrics)
        setup = self._run.read("setup", Setup)
        figures, total = "", None
        if training and setup and (left := now.seconds_left(setup)) is not None:
            total = setup.steps
            figures = (
                f"step {now.step}/{total}  loss {now.loss:.4f}  "
                f"{now.tokens_per_second:,.0f} tokens/s  {format_duration(left)} left"
            )
        self._bar.update(self._task, description=doing, figures=figures, completed=now.step)
        self._bar.tasks[0].total = total  # update() cannot go back to a bar without an end
        was_doing, last_figures, when = self._said
        due = doing != was_doing or (figures != last_figures and time.monotonic() - when > 10)
        if due and not err.is_terminal:
            err.print(f"{doing}  {figures}".strip())
            self._said = (doing, figures, time.monotonic())


def follow(run: RunFolder) -> Status:
    """Wait for a run that others carry out."""
    pause = 2.0
    with Display(run).shown() as display:
        while (now := status(run)).active:
            records = _states(run)
            doing = f"{now.stage}: {now.state}" + (f" ({now.reason})" if now.reason else "")
            # The folder is looked at often. Slurm is asked when that changes, else ever less often.
            ask_again = time.monotonic() + (pause := min(pause * 1.2, 30))
            while time.monotonic() < ask_again and records == _states(run):
                display.update(doing, (now.stage, now.state) == ("train", "running"))
                time.sleep(0.5)
    return now


@contextlib.contextmanager
def watching(run: RunFolder) -> Iterator[None]:
    """Show the progress of a run that this process carries out."""
    over = threading.Event()

    def watch() -> None:
        with Display(run).shown() as display:
            while not over.wait(0.5):
                for stage, state in _states(run).items():
                    if state == "running":
                        display.update(stage, stage == "train")

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()


def _states(run: RunFolder) -> dict[str, str]:
    return {stage: run.record(stage).state for stage in run.submission().stages}
