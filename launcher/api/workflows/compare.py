"""Ranking the runs at or below some paths."""

from collections.abc import Sequence
from pathlib import Path

from launcher.errors import InputError
from launcher.experiments import comparison, finding, summary
from launcher.experiments.comparison import LOSS, Leaderboard
from launcher.runs.sweep import SweepFolder


def compare(paths: Sequence[Path], metric: str | None = None) -> Leaderboard:
    """Without a `metric`, the trials of one sweep are ranked by its own."""
    runs = finding.require_runs(paths)
    return comparison.compare(summary.summarize_all(runs), metric or _usual_metric(paths))


def _usual_metric(paths: Sequence[Path]) -> str:
    sweep = SweepFolder(paths[0].expanduser())
    try:
        record = sweep.record() if len(paths) == 1 and sweep.exists() else None
    except InputError:
        return LOSS
    if not (record and record.metric):
        return LOSS
    return f"{record.metric}:{'max' if record.higher_is_better else 'min'}"
