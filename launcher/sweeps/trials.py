"""Readying a trial's folder for what the decision asks of it."""

from launcher.runs import locks
from launcher.runs.folder import RunFolder
from launcher.runs.records import Stage, Submission
from launcher.runs.sweep import SweepFolder
from launcher.stages import claim, requests, table
from launcher.sweeps.decision import Due

_TRAINING = ("prepare", "train")


def ready(sweep: SweepFolder, due: Due) -> Submission:
    """Let the trial train up to its step. The caller adds its jobs, and writes the submission."""
    run = sweep.trial(due.name)
    stages = [s for s in requests.stages(run.config(), run.plan()) if s in _TRAINING]
    with locks.submitting(run):
        return _pending(run, stages, stages)


def crown(sweep: SweepFolder, name: str) -> tuple[Submission, list[Stage]]:
    """Link `best`, and ready the winner's later stages, of which it returns those that are left.

    If there are any, the caller adds their jobs, and writes the submission.
    """
    run = sweep.trial(name)
    config = run.config()
    stages = requests.stages(config, run.plan())
    sweep.link_best(name)
    with locks.submitting(run):
        left = [stage for stage in stages if not table.spec(stage).is_done(run, config)]
        return _pending(run, stages, left), left


def _pending(run: RunFolder, stages: list[Stage], left: list[Stage]) -> Submission:
    if left:
        run.cancel_marker.unlink(missing_ok=True)
    for stage in left:
        record, log = run.record(stage), run.stage_log(stage)
        record.state, record.fault = "pending", None
        record.earlier_attempts = len(record.attempts)
        record.log_offset = log.stat().st_size if log.exists() else 0
        run.write(stage, record)
    return claim.submission_of(stages, left)
