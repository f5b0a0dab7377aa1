"""Finding the run folders below a folder, without reading what cannot hold any."""

import os
import re
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from launcher import events, manifest
from launcher.errors import InputError
from launcher.runs.folder import RunFolder
from launcher.runs.sweep import SweepFolder

_MARKERS = {manifest.NAME, "pyvenv.cfg", "conda-meta", "CACHEDIR.TAG"}
"""A folder with one of these is an output, an environment or a cache."""
_TOOLS = re.compile(
    r"\..*|__pycache__|node_modules|site-packages|wandb|mlruns|(models|datasets)--.*"
)
_PARTS_OF_A_RUN = {
    *("adapter", "merged", "model", "checkpoints", "rounds", "fedit"),
    *("logs", "tensorboard", "state", "earlier"),
}
_PARTS_OF_A_SWEEP = {"best", "logs", "state", "earlier"}
"""In a copy that followed links, `best` is a folder."""


def require_runs(paths: Iterable[Path]) -> list[RunFolder]:
    """Each run once, in the order of `paths`. A run stands for itself, and any other folder for
    the runs below it."""
    found: dict[Path, RunFolder] = {}
    for path in paths:
        folder = path.expanduser().absolute()
        if not folder.is_dir():
            problem = "is not a folder" if folder.exists() else "does not exist"
            raise InputError(f"{path} {problem}. Give a run's `output`, or a folder with runs.")
        if not (runs := [RunFolder(folder)] if is_run(folder) else runs_below(folder)):
            raise InputError(
                f"{path} is not a run folder, and there is none below it. Give the `output` of a "
                "submitted config."
            )
        for run in runs:
            found.setdefault(run.path.resolve(), run)
    return list(found.values())


def runs_below(folder: Path) -> list[RunFolder]:
    """At any depth, by name. A run that is also behind a link, as `best` is, has its real name."""
    home, seen = folder.resolve(), set[tuple[int, int]]()
    found, starts = list[Path](), deque([folder])
    while starts:
        start = starts.popleft()
        # A link to a folder above would bring in runs that are not below this one.
        if start == folder or start.resolve() not in home.parents:
            found += _walk(start, seen, starts)
    return [RunFolder(path) for path in sorted(found, key=_natural)]


def is_run(folder: Path) -> bool:
    """Also if its records cannot be used, which its status then reports."""
    try:
        return RunFolder(folder).exists()
    except InputError:
        return True
    except OSError:
        return os.path.isdir(RunFolder(folder).state)  # noqa: PTH112 (Path's may raise.)


def _walk(folder: Path, seen: set[tuple[int, int]], links: deque[Path]) -> Iterator[Path]:
    try:
        about = folder.stat()
        if (about.st_dev, about.st_ino) in seen:
            return
        seen.add((about.st_dev, about.st_ino))
        with os.scandir(folder) as listing:
            entries = {entry.name: entry for entry in listing}
    except FileNotFoundError:
        return
    except OSError as error:
        events.warn(f"{folder} was not searched: {error.strerror}.")
        return
    if not _MARKERS.isdisjoint(entries):
        return
    if is_one := "state" in entries and is_run(folder):
        yield folder
    own = _PARTS_OF_A_RUN if is_one else set()
    if "trials" in entries and SweepFolder(folder).exists():
        own = _PARTS_OF_A_SWEEP
    for name, entry in entries.items():
        if name in own or not _is_folder(entry):
            continue
        if _TOOLS.fullmatch(name) and not is_run(folder / name):
            continue
        if entry.is_symlink():
            links.append(folder / name)
        else:
            yield from _walk(folder / name, seen, links)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    with suppress(OSError):  # A link may lead to itself.
        return entry.is_dir()
    return False


def _natural(path: Path) -> list[list[str | int]]:
    """`rank-8` comes before `rank-16`."""
    split = (re.split(r"([0-9]+)", part) for part in path.parts)
    return [[int(one) if place % 2 else one for place, one in enumerate(part)] for part in split]
