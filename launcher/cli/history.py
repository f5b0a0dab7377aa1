"""`status` of a series."""

import time

from rich.table import Table

from launcher.cli.console import out
from launcher.series.folder import Series


def as_json(series: Series) -> dict[str, object]:
    public = {"name", "started", "why", "outcome", "verdict", "gpu_hours", "pruned"}
    runs = [entry.model_dump(mode="json", include=public) for entry in series.history().runs]
    return {"current": series.current(), "history": runs}


def show(series: Series) -> None:
    table = Table("run", "started", "outcome", "figures", box=None, pad_edge=False)
    for entry in series.history().runs:
        if not entry.pruned:
            name = entry.name + " (current)" * (entry.name == series.current())
            started = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.started))
            table.add_row(name, started, *entry.summary)
    out.print(table)
    out.print()
