"""Plain columns, which stay quick for hundreds of rows and can be read by `grep` and `awk`."""

import shutil

from launcher.cli.console import printable
from launcher.experiments.table import TextTable

_SHORTEST_NOTE = 24


def show(table: TextTable) -> None:
    """A last column that is headed `note` is cut to fit the line."""
    rows = [[printable(cell) for cell in row] for row in (table.header, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    line = shutil.get_terminal_size(fallback=(200, 0)).columns
    room = max(line - sum(widths[:-1]) - 2 * len(widths[:-1]), _SHORTEST_NOTE)
    for row in rows:
        if table.header[-1] == "note" and len(row[-1]) > room:
            row[-1] = row[-1][: room - 3] + "..."
    print("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows), flush=True)
