"""Results go to stdout; progress, warnings and errors go to stderr."""

import json
from typing import Any

from rich.console import Console

# Users' text may look like markup, and a path that is wrapped cannot be copied.
out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def print_json(data: Any) -> None:
    print(json.dumps(data, indent=2, default=str))


def warn(text: str) -> None:
    err.print(f"warning: {text}", style="yellow")
