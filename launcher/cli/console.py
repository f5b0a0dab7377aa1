"""Results go to stdout; progress, warnings and errors go to stderr."""

import json
from contextlib import AbstractContextManager
from typing import Any

from rich.console import Console

from launcher import events

# Users' text may look like markup, and a path that is wrapped cannot be copied.
out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)
warned: set[str] = set()


def print_json(data: Any) -> None:
    print(json.dumps(data, indent=2, default=str))


def printable(text: str, keep: str = "") -> str:
    """With its control characters spelt out, as a row must not steer the terminal."""
    return "".join(c if c.isprintable() or c in keep else repr(c)[1:-1] for c in text)


def warn(text: str) -> None:
    """Once in a command, which may show a run's plan and then its status."""
    if text not in warned:
        warned.add(text)
        err.print(f"warning: {text}", style="yellow")


def warnings_to_stderr() -> AbstractContextManager[None]:
    """Those of `events.warn`, which are otherwise printed among the results."""

    def show(event: events.Event) -> None:
        if isinstance(event, events.Warned):
            warn(event.message)

    return events.listening(show, alone=True)
