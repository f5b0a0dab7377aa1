"""`status` of a series."""

import time

from rich.table import Table

from launcher.cli.console import out, warn
from launcher.errors import InputError
from launcher.series.folder import Entry, Series


def as_json(series: Series) -> dict[str, object]:
    public = {"name", "started", "why", "outcome", "verdict", "gpu_hours", "pruned"}
    runs = [entry.model_dump(mode="json", include=public) for entry in _entries(series)]
    return {"current": series.current(), "history": runs}


def show(series: Series) -> None:
    table = Table("run", "started", "outcome", "figures", box=None, pad_edge=False)
    for entry in _entries(series):
        if not entry.pruned:
            name = entry.name + " (current)" * (entry.name == series.current())
            started = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.started))
            table.add_row(name, started, *entry.summary)
    out.print(table)
    out.print()


def _entries(series: Series) -> list[Entry]:
    try:
        return series.history().runs
    except InputError as error:
        warn(str(error))
        return []
