"""Taking a run folder over: as a new run, to continue the one in it, or in that one's place."""

import contextlib
import itertools
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from launcher import forked
from launcher.config.loading import Loaded
from launcher.errors import InputError
from launcher.models.files import whole_weights
from launcher.runs import identity, locks
from launcher.runs.folder import RunFolder
from launcher.runs.plan import Layout, Plan
from launcher.runs.records import Stage, Submission
from launcher.runs.status import status
from launcher.series.folder import Series
from launcher.stages.cancelling import withdraw_waiting_jobs

if TYPE_CHECKING:
    from launcher.checks.report import Report


class AlreadyUnderWay(Exception):
    """Another submission has the run."""


def checked(loaded: Loaded, restart: bool, layout: Layout | None = None) -> "Report":
    """Run the checks, those against the folder's earlier run among them. Nothing is written."""
    from launcher.checks.plan import check

    run = RunFolder(loaded.config.output)
    _refuse_conflicts(run, loaded, None, restart)
    earlier = run.plan() if run.exists() and not restart else None
    checks = partial(check, loaded.config, layout=layout, place=loaded.place, earlier=earlier)
    # This process may stay until the run ends, and torch with transformers takes 350 MiB.
    report = checks() if "torch" in sys.modules else forked.call(checks, "checking the run")
    _refuse_conflicts(run, loaded, report.plan, restart)
    return report


@contextlib.contextmanager
def claimed(
    loaded: Loaded, plan: Plan, stages: list[Stage], restart: bool
) -> Iterator[list[Stage]]:
    """Store the run, and yield the stages that are left. The block writes the submission."""
    run = RunFolder(loaded.config.output)
    with locks.submitting(run):
        _refuse_conflicts(run, loaded, plan, restart)
        if run.exists():
            withdraw_waiting_jobs(run)
            if restart:
                _set_aside(run)
        left = [stage for stage in stages if not _done(run, loaded, stage)]
        if left:
            run.cancel_marker.unlink(missing_ok=True)
            if "train" in left and not run.saved_step():
                # The settings may have changed, and with them the loss before training.
                for stale in (run.metrics, run.state / "setup.json"):
                    stale.unlink(missing_ok=True)
            run.store(loaded.config, plan)
        elif status(run).state != "completed":  # The stage that failed is no longer asked for.
            run.store(loaded.config, plan)
            run.write("submission", submission_of(stages, left))
        for stage in left:
            record = run.record(stage)
            record.state, record.fault = "pending", None
            record.earlier_attempts = len(record.attempts)
            log = run.stage_log(stage)
            record.log_offset = log.stat().st_size if log.exists() else 0
            run.write(stage, record)
        yield left


def submission_of(stages: list[Stage], left: list[Stage]) -> Submission:
    """A trained run needs no tokens, even if their cache is gone."""
    return Submission(stages=[stage for stage in stages if stage != "prepare" or stage in left])


def _done(run: RunFolder, loaded: Loaded, stage: Stage) -> bool:
    trained = run.result.exists() and run.record("train").state == "completed"
    if stage in ("evaluate", "promote"):
        done = trained and run.record(stage).state == "completed"
        return done and run.config().evaluate == loaded.config.evaluate
    if stage != "merge":
        return trained
    if not (trained and _has_weights(run.merged) and run.record(stage).state == "completed"):
        return False
    old, new = (
        c.merge and c.merge.model_dump(exclude={"slurm"}) for c in (run.config(), loaded.config)
    )
    return old == new


def _has_weights(model: Path) -> bool:
    """The merge's report is not asked: the user may have edited the folder, or saved it anew."""
    try:
        return bool(whole_weights(model, adapter=False))
    except (OSError, ValueError):
        return False


def _refuse_conflicts(run: RunFolder, loaded: Loaded, plan: Plan | None, restart: bool) -> None:
    if Series(run.path).exists():
        raise InputError(
            f"{loaded.place('output')}: output: {run.path} is a series of runs. Use `retrain`, or "
            "choose another folder."
        )
    if loaded.config.full and run.model.exists() and run.result != run.model:
        raise InputError(
            f"{loaded.place('output')}: output: {run.model} exists and is no run's result, but "
            "that is where this run's would go. Choose another folder."
        )
    if not run.exists():
        cut_short = (run.state / "plan.json").exists()
        outputs = (run.merged, run.adapter, run.checkpoints, run.metrics, run.config_file)
        rounds = (run.rounds.path, run.fedit) if loaded.config.federated else ()
        if not cut_short and (taken := [p.name for p in (*outputs, *rounds) if p.exists()]):
            raise InputError(
                f"{loaded.place('output')}: output: {run.path} is not a run folder, but holds "
                f"{', '.join(taken)}, which a run would overwrite. Choose another folder."
            )
        return
    now = status(run, strict=True)
    if restart:
        if now.active:
            raise InputError(f"{run.path} is {now.state}. Cancel it before --restart.")
        if plan and (inside := _inputs_inside(run, plan)):
            raise InputError(f"{inside} is part of the run that --restart sets aside. Copy it out.")
        return
    # Until something is saved, there is no result that a change could spoil.
    if now.active or run.saved_step() or run.result.exists():
        changes = identity.changed_settings(run.config(), loaded.config)
        changes += identity.changed_content(run.plan(), plan) if plan else []
        if changes:
            raise InputError(
                *(f"{loaded.place(change.partition(':')[0])}: {change}" for change in changes),
                f"That would alter the result of the run in {run.path}. Undo it, choose another "
                "output, or give --restart, which sets that run aside and deletes nothing.",
            )
    if now.active:
        raise AlreadyUnderWay


def entries(run: RunFolder) -> list[Path]:
    # `state` is last, so that a folder which was half set aside still counts as a run.
    outputs = (run.merged, run.result, run.checkpoints, run.metrics, run.logs, run.config_file)
    extras = (run.rounds.path, run.fedit, run.path / "tensorboard", run.path / "report.html")
    return [path for path in (*outputs, *extras, run.state) if path.exists()]


def _inputs_inside(run: RunFolder, plan: Plan) -> Path | None:
    inputs = [pinned.path for pinned in (plan.model, plan.init_from) if pinned]
    return next((p for p in inputs for entry in entries(run) if p.is_relative_to(entry)), None)


def _set_aside(run: RunFolder) -> None:
    places = (run.path / "earlier" / str(number) for number in itertools.count(1))
    place = next(place for place in places if not place.exists())
    place.mkdir(parents=True)
    for entry in entries(run):
        entry.rename(place / entry.name)
