"""Ending a run's training now, and delivering what it has."""

from collections.abc import Sequence
from pathlib import Path

from launcher.api.reporting import Reporter
from launcher.api.workflows.submit import Submitted, already_done, submit
from launcher.config.layers import Override, nested
from launcher.config.tree import Node
from launcher.errors import InputError
from launcher.runs import length, locks, metrics
from launcher.runs.folder import RunFolder
from launcher.series.folder import run_at
from launcher.stages.extension import require_own_length
from launcher.stages.status import Status, status
from launcher.stages.table import BEFORE_TRAINING


def finish(path: Path, overrides: Sequence[Override], reporter: Reporter) -> Submitted:
    """A run that is under way is only told. Any other is submitted again, and takes no step."""
    run = run_at(path)
    require_own_length(run, "finish")
    if run.config().federated:
        raise InputError(
            f"finish: {run.path} is federated, and delivers only its last round. `cancel` it, and "
            "`merge` the adapter of a round."
        )
    with locks.submitting(run):
        now = status(run, strict=True)
        trains = now.stage in (*BEFORE_TRAINING, "train") and now.state != "completed"
        if asks := trains and not length.is_finishing(run):
            length.request_finish(run, _trained_steps(run, now))
    if now.active or now.state == "completed":
        reporter.say(_what_follows(now, trains) if now.active else already_done(run))
        if overrides:
            reporter.warn("No job is started, so the settings that you gave are not used.")
        return Submitted(run, now, on_slurm=any(stage.job for stage in now.stages))
    try:
        submitted = submit(run.submitted_file, _for_own_config(run, overrides), reporter)
    except InputError:
        if asks:
            length.withdraw_finish(run)
        raise
    assert isinstance(submitted, Submitted)
    return submitted


def _trained_steps(run: RunFolder, now: Status) -> int:
    """Refuses a run whose weights have not changed."""
    train, step = run.config().train, run.saved_step()
    if (now.stage, now.state) == ("train", "running"):
        step = max(step, metrics.progress(run.metrics).step)
    # With a warm-up, the rate of step 1 is zero.
    if step <= bool(train.warmup_steps or train.warmup_ratio):
        advice = "Wait for its first steps, or `cancel` it." if now.active else "`submit` it."
        raise InputError(
            f"{run.path} has no trained weights{' yet' if now.active else ' in a checkpoint'}, so "
            f"there is nothing to deliver. {advice}"
        )
    return step


def _what_follows(now: Status, trains: bool) -> str:
    if not trains:
        return "Training has ended already, and the later stages are under way."
    if now.state == "running":
        return "Training ends after its current step."
    return "The run is waiting for its job, which will deliver the result and train no further."


def _for_own_config(run: RunFolder, overrides: Sequence[Override]) -> list[Override]:
    """The folder may have been moved. It may be anybody's, and cannot vouch for a model's code."""
    here = nested(["output"], Node(str(run.path), str(run.config_file), quoted=True))
    return ["model.trust_remote_code=false", *overrides, here]
