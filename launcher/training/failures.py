"""Why training gave nothing useful, and what to do about it."""

from collections.abc import Iterable
from pathlib import PurePath

from launcher.errors import RunError

_ROWS_NAMED = 5


class NotFinite(RunError):
    """A loss or gradient is not finite. Every rank raises it at the same point."""


def not_finite(what: str, origins: Iterable[str], float16: bool, updated: bool) -> NotFinite:
    """`origins` are `file:line`. Until the weights are `updated`, the rate cannot be the cause."""
    remedies = ["set model.dtype to bfloat16 or float32"] if float16 else []
    remedies.append("lower train.learning_rate" if updated else "check the model's weights")
    return NotFinite(
        f"{what} is not finite, on the rows {_briefly(list(dict.fromkeys(origins)))}. "
        f"Look at those rows, or {', or '.join(remedies)}. Then submit with --restart."
    )


def no_gradient(result: str) -> RunError:
    layers = "that adapter.target_modules names layers that text goes through, "
    return RunError(
        f"No gradient ever moved the {result}, so training did not change the {result} but for "
        f"weight decay. Check {layers if result == 'adapter' else ''}that the rows leave something "
        "to learn (a loss above 0, and answers that differ where they are compared), and that the "
        "run is longer than its first warm-up step. Then submit with --restart."
    )


def _briefly(origins: list[str]) -> str:
    """Each file once, and by its folder and name only."""
    lines: dict[str, list[str]] = {}
    for origin in origins[:_ROWS_NAMED]:
        file, _, line = origin.rpartition(":")
        lines.setdefault(file, []).append(line)
    named = (f"{PurePath(*PurePath(file).parts[-2:])}:{', '.join(lines[file])}" for file in lines)
    more = len(origins) - _ROWS_NAMED
    return "; ".join(named) + (f" and {more:,} more" if more > 0 else "")
