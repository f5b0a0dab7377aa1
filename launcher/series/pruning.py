"""Deleting old runs, and nothing else."""

import contextlib
import shutil
from pathlib import Path

from launcher import atomic
from launcher.runs.folder import RunFolder
from launcher.series import results, snapshot
from launcher.series.folder import Series
from launcher.stages.claim import entries


def prune(series: Series, keep: int) -> None:
    with series.editing() as history:
        current = next((one for one in history.runs if one.name == series.current()), None)
        spared = {series.current(), current.against if current else None}
        spared |= _built_upon(series, [*(one.name for one in history.runs[-keep:]), *spared])
        old = [one for one in history.runs[:-keep] if one.name not in spared]
        for entry in old:
            entry.pruned = True
    # Marked first, so that no rollback returns to half a run. What is left goes the next time.
    for entry in old:
        try:
            delete(series.run(entry.name))
        except OSError as error:
            print(f"warning: {entry.name} was not pruned: {error}", flush=True)


def _built_upon(series: Series, kept: list[str | None]) -> set[str]:
    """The runs that hold the base of a kept run, or the adapter that the config starts from."""
    runs = [run for name in kept if name and (run := series.run(name)).exists()]
    needed = [run.plan().model.path for run in runs]
    for config in (run.config() for run in runs):
        if config.adapter.init_from and not config.retrain.warm_start:
            needed.append(Path(config.adapter.init_from))
    home = series.path.resolve()
    inside = (path.resolve() for path in needed if home in path.resolve().parents)
    return {path.relative_to(home).parts[0] for path in inside}


def delete(run: RunFolder) -> None:
    """What others have put into the run's folder, or beside its model's files, stays."""
    if run.path.is_symlink() or not run.path.exists():
        return
    stock, models = results.stock(run), results.folders(run)
    for name in stock.sizes if stock else []:
        if not any((run.path / folder).is_symlink() for folder in Path(name).parents):
            (run.path / name).unlink(missing_ok=True)
    for folder in models:
        for inner in [*sorted(folder.rglob("*/"), reverse=True), folder]:
            with contextlib.suppress(OSError):
                inner.rmdir()
    own = [snapshot.folder(run), run.path / ".locks", *run.path.glob(atomic.PARTIAL)]
    own += [run.path / ".merged.lock", *entries(run)]
    # Without its state the folder is no run, and a model's folder in it is what others left.
    leave = models if stock or not run.state.exists() else []
    for path in (path for path in own if path not in leave):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        run.path.rmdir()
