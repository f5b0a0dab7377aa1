"""Putting an extension's result in the place of the earlier one, which is moved and not deleted."""

import itertools
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from launcher import atomic, events, manifest
from launcher.artifacts.damage import CARD
from launcher.evaluation.results import OF_RESULT
from launcher.exporting import report as export_report
from launcher.merging import report as merge_report
from launcher.runs import delivery, length, stored
from launcher.runs.delivery import Delivery
from launcher.runs.folder import RunFolder


def deliver(run: RunFolder, made: Delivery | None, publish: Callable[[Path], None]) -> None:
    """`publish` writes and checks the result at the path that it is given.

    A federation's result is no single step, so nothing is `made`.
    """
    extension = length.extension(run)
    if not extension or extension.delivered:
        # Before the result appears, which would otherwise not be believed with steps left to do.
        if made:
            run.write(delivery.RECORD, made)
        publish(run.result)
        return
    place = run.result.resolve()  # It may be a link to a larger disk.
    staged = place.with_name(f".{place.name}.next") / run.result.name
    _discard(staged)
    publish(staged)
    if _is_the_same(staged, place):  # The best step is still the same.
        _discard(staged)
    else:
        _retire_what_was_made_from_it(run)
        _replace(run, place, staged)
    with suppress(OSError):
        staged.parent.rmdir()
    if made:
        run.write(delivery.RECORD, made)
    length.store_extension(run, extension.model_copy(update={"delivered": True}))


def _replace(run: RunFolder, place: Path, staged: Path) -> None:
    """After a kill between the two renames, the next attempt publishes again."""
    moved = None
    if place.exists() and run.result.is_symlink():
        names = (place.with_name(f"{place.name}-replaced-{n}") for n in itertools.count(1))
        moved = place.rename(next(name for name in names if not os.path.lexists(name)))
    elif place.exists():
        moved = run.set_aside(run.result)
    staged.rename(place)
    atomic.sync(place.parent)
    if moved:
        print(f"the earlier result is now {moved}", flush=True)


def _retire_what_was_made_from_it(run: RunFolder) -> None:
    for name in OF_RESULT:
        stored.remove(run.record_file(name))
    # The merge stage replaces its own output, once the new one is checked.
    if not run.config().merges and run.merged.is_dir() and merge_report.survey(run.merged).sizes:
        events.warn(
            f"{run.merged} held the earlier result, and is now {run.set_aside(run.merged)}. "
            "`merge` the run again."
        )
    renewed = [one.name for one in run.config().export]
    for folder in (path for path in export_report.folders(run) if path.name not in renewed):
        events.warn(f"{folder} held the earlier result, and is now {run.set_aside(folder)}.")


def _is_the_same(staged: Path, place: Path) -> bool:
    new, old = manifest.read(staged), manifest.read(place)
    if not (new and old):
        return False
    ours, theirs = (
        {name: file.xxh128 for name, file in one.files.items() if name != CARD}
        for one in (new, old)
    )
    return ours == theirs and manifest.holds(place, old)


def _discard(staged: Path) -> None:
    if written := manifest.read(staged):
        manifest.remove(staged, written.files)
