"""A config as it applies to the folder that it names."""

from collections.abc import Sequence
from pathlib import Path

from launcher.config.loading import Loaded, load
from launcher.migrations.defaults import as_begun
from launcher.runs.folder import RunFolder
from launcher.series.folder import Series


def load_run(path: Path, overrides: Sequence[str] = (), restart: bool = False) -> Loaded:
    loaded = load(path, overrides)
    output = loaded.config.output
    if newest := next(Series(output).newest_first(), None):
        return as_begun(loaded, newest, series=True)
    return loaded if restart else as_begun(loaded, RunFolder(output))
