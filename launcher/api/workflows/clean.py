"""Choosing what `clean` looks at."""

from collections.abc import Sequence
from pathlib import Path
from typing import get_args

from launcher.cleaning import tokens
from launcher.cleaning.cleaner import Cleaner
from launcher.cleaning.items import Kind
from launcher.errors import InputError, did_you_mean
from launcher.experiments import finding
from launcher.runs.folder import RunFolder
from launcher.runs.sweep import SweepFolder

UNUSED_DAYS = 7.0


def cleaner(
    paths: Sequence[Path], only: Sequence[str], unfinished: bool, unused_days: float
) -> Cleaner:
    """`unfinished` applies to the runs among `paths`, and to the trials of sweeps among them."""
    known = get_args(Kind)
    kinds = [word.strip() for words in only for word in words.split(",")]
    for kind in kinds:
        if kind not in known:
            raise InputError(f"--only {kind}: give {', '.join(known)}.{did_you_mean(kind, known)}")
    if not unused_days >= 0:
        raise InputError("--unused-days must be 0 or more.")
    caches = [path for path in paths if tokens.entries(path.expanduser())]
    # A cache may be a folder of runs too.
    others = [path for path in paths if path not in caches or finding.runs_below(path.expanduser())]
    runs = [RunFolder(run.path.resolve()) for run in finding.require_runs(others)]
    named = {path.expanduser().resolve() for path in paths}
    given_up = [
        run
        for run in (runs if unfinished else [])
        if run.path in named or ((sweep := SweepFolder.of(run)) and sweep.path in named)
    ]
    if unfinished and not given_up:
        raise InputError(
            "--unfinished applies only to runs and sweeps that you name, and not to a folder of "
            "them. Name each one whose progress may be lost."
        )
    chosen = [kind for kind in known if kind in kinds or not kinds]
    return Cleaner(runs, chosen, unused_days, given_up, [path.expanduser() for path in caches])
