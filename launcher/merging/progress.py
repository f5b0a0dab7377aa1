"""Progress on stderr: a bar on a terminal, and a line now and then in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from rich.console import Console
from rich.progress import Progress

from launcher.config.fields import format_size

_LOG_INTERVAL = 10


@contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes the bytes just done, from any thread."""
    terminal = sys.stderr.isatty()
    bar = Progress(console=Console(stderr=True), transient=True, disable=not terminal)
    task = bar.add_task(title, total=total)
    due = time.monotonic()

    def advance(done: int) -> None:
        nonlocal due
        bar.advance(task, done)
        if not terminal and time.monotonic() >= due:
            due = time.monotonic() + _LOG_INTERVAL
            share = bar.tasks[0].percentage
            print(f"{title}: {share:.0f}% of {format_size(total)}", file=sys.stderr, flush=True)

    with bar if terminal else nullcontext():
        yield advance
