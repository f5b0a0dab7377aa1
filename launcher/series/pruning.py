"""Deleting old runs, and nothing else."""

import contextlib
from pathlib import Path

from launcher import events, manifest
from launcher.artifacts.damage import first_damage
from launcher.errors import InputError
from launcher.exporting import report as export_report
from launcher.merging import report
from launcher.runs import result
from launcher.runs.folder import RunFolder
from launcher.runs.plan import Plan
from launcher.series import written
from launcher.series.folder import Series


def prune(series: Series, keep: int) -> None:
    with series.editing() as history:
        current = next((one for one in history.runs if one.name == series.current()), None)
        spared = {series.current(), current.against if current else None}
        try:
            spared |= _built_upon(series, [*(one.name for one in history.runs[-keep:]), *spared])
        except InputError as error:
            events.warn(f"no run was pruned, as one may be needed: {error}")
            return
        old = [one for one in history.runs[:-keep] if one.name not in spared]
        for entry in old:
            entry.pruned = True
    # Marked first, so that no rollback returns to half a run. What is left goes the next time.
    for entry in old:
        try:
            remove(series.run(entry.name))
        except (InputError, OSError) as error:
            events.warn(f"{entry.name} was not pruned: {error}")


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
    """A run that was never submitted, so that no plan lists its snapshot."""
    if not run.path.is_symlink():
        copies = (name for name in manifest.names(run.path) if name.startswith("data/source-"))
        manifest.remove(run.path, copies)
        remove(run)


def remove(run: RunFolder) -> None:
    """What others have put into the run's folder stays, as does what they have changed there."""
    if run.path.is_symlink() or not run.path.exists():
        return
    trained = result.survey(run)
    # Without a manifest, only a sound result beside its run's records is known to be ours.
    if trained.hashed or (run.read("plan", Plan) and not first_damage(trained)):
        manifest.remove(trained.folder, trained.untouched)
    if (merged := report.survey(run.merged)).sizes:
        manifest.remove(merged.folder, merged.untouched)
    for exported in map(export_report.survey, export_report.folders(run)):
        manifest.remove(exported.folder, exported.untouched)
    for link in written.links(run):
        link.unlink()
    manifest.remove(run.path, written.files(run))
    for name in (
        "data",
        "checkpoints",
        "rounds",
        "fedit",
        "tensorboard",
        "export",
        "logs",
        "state",
    ):
        _remove_if_empty(run.path / name)
    with contextlib.suppress(OSError):
        run.path.rmdir()


def _remove_if_empty(folder: Path) -> None:
    if folder.is_dir() and not folder.is_symlink():
        for inner in folder.iterdir():
            _remove_if_empty(inner)
        with contextlib.suppress(OSError):
            folder.rmdir()
