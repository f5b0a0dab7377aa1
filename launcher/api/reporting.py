"""How a workflow tells whoever called it what is going on."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from launcher.checks.report import CheckReport

_SECONDS_BETWEEN_LINES = 10


@dataclass(frozen=True)
class Activity:
    """What a run is doing. It has `steps` and `figures` only while it trains."""

    doing: str
    step: int = 0
    steps: int | None = None
    figures: str = ""


ShowProgress = Callable[[Activity], None]


class Reporter(Protocol):
    def say(self, text: str) -> None: ...

    def warn(self, text: str) -> None: ...

    def show_plan(self, report: "CheckReport") -> None:
        """The checks have passed, and the run is about to start."""

    def progress(self) -> AbstractContextManager[ShowProgress]:
        """Within the block, the function is called about twice a second."""


@dataclass(frozen=True)
class PlainReporter:
    """Lines on whatever `sys.stderr` is at the time, such as a notebook's cell."""

    quiet: bool = False

    def write(self, text: str) -> None:
        # Work must not fail because nobody reads what is said of it.
        if sys.stderr and not self.quiet:
            with suppress(OSError, ValueError):
                sys.stderr.write(text)
                sys.stderr.flush()

    def say(self, text: str) -> None:
        self.write(f"{text}\n")

    def warn(self, text: str) -> None:
        self.say(f"warning: {text}")

    def show_plan(self, report: "CheckReport") -> None:
        for warning in report.warnings:
            self.warn(warning)

    @contextmanager
    def progress(self) -> Iterator[ShowProgress]:
        last, when = Activity(""), 0.0

        def show(now: Activity) -> None:
            nonlocal last, when
            due = time.monotonic() - when > _SECONDS_BETWEEN_LINES
            if now.doing != last.doing or (due and now.figures != last.figures):
                self.say(f"{now.doing}  {now.figures}".strip())
                last, when = now, time.monotonic()

        yield show
