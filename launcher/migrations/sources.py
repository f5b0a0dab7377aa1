"""Runs whose files were chosen by the launcher's own rules, before `datasets` chose them."""

import glob
from collections.abc import Iterator
from pathlib import Path

from launcher.config.data import Source
from launcher.config.schema import Config
from launcher.data.listing import data_files
from launcher.runs.folder import RunFolder
from launcher.runs.plan import PinnedData


def pinned_paths(
    config: Config, earlier: PinnedData | None, number: int, source: Source
) -> list[Path]:
    """The files that such a run began on, if the source is as it was. Today's may be others."""
    if not earlier or earlier.rules > 1:
        return []
    run = RunFolder(config.output)
    stored = run.config().data
    before = [*stored.sources("train"), *stored.sources("eval")][number : number + 1]
    chooses = {"path", "split", "subset", "revision"}
    if [one.model_dump(include=chooses) for one in before] != [source.model_dump(include=chooses)]:
        return []
    paths = [file.path for file in earlier.files if file.source == number]
    planned = run.record_file("plan").stat().st_mtime
    is_added = (p not in paths and p.stat().st_mtime > planned for p in _candidates(source, run))
    return paths if all(path.is_file() for path in paths) and not any(is_added) else []


def _candidates(source: Source, run: RunFolder) -> Iterator[Path]:
    named = Path(source.path)
    root = next((one for one in (named, *named.parents) if one.is_dir()), None)
    if root and named.is_absolute() and not named.is_file():
        pattern = "**/*" if root == named else str(named.relative_to(root))
        found = (root / name for name in glob.glob(pattern, root_dir=root, recursive=True))  # noqa: PTH207
        names = data_files(str(path.relative_to(root)) for path in found if path.is_file())
        yield from (root / name for name in names if not (root / name).is_relative_to(run.path))
