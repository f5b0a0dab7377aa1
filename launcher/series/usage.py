"""What a run has cost."""

from launcher.evaluation.results import OF_STAGE, read
from launcher.runs.folder import RunFolder
from launcher.runs.records import Attempt


def seconds(run: RunFolder, attempt: Attempt) -> float:
    """An attempt that was killed, or goes on, has lasted until the last line of its log."""
    log = run.rank_log(attempt.number, 0)
    ended = attempt.ended or (log.stat().st_mtime if log.exists() else attempt.started)
    return max(0.0, ended - attempt.started)


def gpu_hours(run: RunFolder) -> float:
    attempts = [attempt for attempt in run.record("train").attempts if attempt.layout.gpus]
    evaluation = read(run, OF_STAGE)
    training = sum(seconds(run, attempt) * attempt.layout.ranks for attempt in attempts)
    return (training + (evaluation.gpu_seconds if evaluation else 0)) / 3600
