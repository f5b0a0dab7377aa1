"""A config as it applies to the folder that it names."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from launcher import plugins
from launcher.checks.shared import Shared
from launcher.config.layers import ConfigSource, Override
from launcher.config.loading import Loaded, load
from launcher.config.schema import Config
from launcher.errors import InputError
from launcher.migrations import defaults
from launcher.runs.folder import RunFolder
from launcher.series.folder import Series
from launcher.stages import extension
from launcher.stages.ownership import own_output

if TYPE_CHECKING:
    from launcher.checks.report import CheckReport


def load_run(
    source: ConfigSource,
    overrides: Sequence[Override] = (),
    restart: bool = False,
    extend: bool = False,
) -> Loaded:
    loaded = _for_its_folder(source, overrides, restart)
    return extension.asked_for(loaded, restart) if extend else loaded


def _for_its_folder(source: ConfigSource, overrides: Sequence[Override], restart: bool) -> Loaded:
    stored = None if restart else _stored_config(source)
    loaded = load(source, overrides, stored)
    if here := own_output(source, loaded):
        loaded = load(source, [*overrides, here], stored)
    loaded = with_all_plugins(loaded)
    output = loaded.config.output
    if newest := next(Series(output).newest_first(), None):
        return as_begun(loaded, newest, series=True)
    return loaded if restart else as_begun(loaded, RunFolder(output))


def with_all_plugins(loaded: Loaded, shared: Shared | None = None) -> Loaded:
    """`load` leaves out those whose module may be installed only behind `slurm.python`."""
    config, shared, found = loaded.config, shared or Shared(), {}
    for key, reference in config.unpinned.items():
        from launcher.cluster import prefix

        work = partial(_pinned, f"{loaded.place(key)}: {key}", reference)
        find = partial(prefix.call, config.slurm, work, f"looking for {reference}", {})
        found[key] = shared.once("plugin", reference, find)
    return replace(loaded, config=config.with_plugins(found)) if found else loaded


def _pinned(where: str, reference: str) -> plugins.Plugin:
    try:
        return plugins.pin(reference)
    except ValueError as error:
        raise InputError(f"{where}: {error}") from None


def _stored_config(source: ConfigSource) -> Config | None:
    """If this is a run's own copy of its config: that config, with the plugins that it had."""
    if not isinstance(source, Path):
        return None
    file = source.absolute()
    for run in map(RunFolder, file.parents[:3]):
        if file == run.config_file or file.is_relative_to(run.state):
            with suppress(InputError, OSError):
                return run.config() if run.exists() else None
    return None


def as_begun(loaded: Loaded, run: RunFolder, series: bool = False) -> Loaded:
    """With the defaults of the release that began the run."""
    try:
        plan, begun = run.plan(), run.config()
    except InputError:
        return loaded
    return loaded if plan.defaults > 1 else defaults.kept_from(begun, loaded, series)


def note_kept(loaded: Loaded, report: "CheckReport") -> None:
    kept, targets = dict(loaded.kept or {}), report.plan.targets
    if targets and targets.inherited:
        kept["adapter.target_modules"] = "all-linear"
    if kept:
        keys = ", ".join(f"{key}: {json.dumps(value)}" for key, value in kept.items())
        report.data.notes.append(
            f"An earlier launcher began this, and its defaults stay: {keys}. See CHANGELOG.md."
        )
