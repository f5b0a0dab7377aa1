"""`status` of a series."""

import time

from rich.table import Table

from launcher.cli.console import out, warn
from launcher.errors import InputError
from launcher.series.folder import Series
from launcher.series.history import History, RunEntry


def as_json(series: Series) -> dict[str, object]:
    public = {"name", "started", "why", "outcome", "verdict", "gpu_hours", "pruned"}
    runs = [entry.model_dump(mode="json", include=public) for entry in _entries(series)]
    holding = History(runs=_entries(series)).holding
    return {"current": series.current(), "holding": bool(holding), "history": runs}


def show(series: Series) -> None:
    table = Table("run", "started", "outcome", "figures", box=None, pad_edge=False)
    for entry in _entries(series):
        if not entry.pruned:
            name = entry.name + " (current)" * (
                entry.name == series.current() and series.link.exists()
            )
            started = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.started))
            table.add_row(name, started, *entry.summary)
    out.print(table)
    if holding := History(runs=_entries(series)).holding:
        out.print(f"Since {holding.name} was rolled back, promotions wait for `retrain --accept`.")
    if series.link.is_symlink() and not series.link.exists():
        warn(f"{series.link} points to nothing. The next `retrain` mends that.")
    out.print()


def _entries(series: Series) -> list[RunEntry]:
    try:
        if damage := series.damage:
            warn(f"{damage}.")
        return series.history().runs
    except InputError as error:
        warn(str(error))
        return []
