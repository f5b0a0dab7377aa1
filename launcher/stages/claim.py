"""Taking a run folder over: as a new run, to resume the one in it, or in that one's place."""

import contextlib
import itertools
import os
import shutil
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from launcher import forked
from launcher.config.loading import Loaded
from launcher.config.schema import Config
from launcher.errors import InputError
from launcher.runs import cache_users, identity, length, locks, pausing, warnings
from launcher.runs.folder import RunFolder
from launcher.runs.plan import Plan, Topology
from launcher.runs.records import Stage, Submission
from launcher.runs.sweep import SweepFolder
from launcher.series.folder import Series
from launcher.stages import extension, repairs, table
from launcher.stages.cancelling import withdraw_waiting_jobs
from launcher.stages.ownership import entries, in_the_way, source_around
from launcher.stages.settings import note_kept
from launcher.stages.status import Status, status
from launcher.stages.stored_jobs import StoredJobs
from launcher.training import tracker_clients

if TYPE_CHECKING:
    from launcher.checks.report import CheckReport


class AlreadyUnderWay(Exception):
    """Another submission has the run."""


def checked(loaded: Loaded, restart: bool, topology: Topology | None = None) -> "CheckReport":
    """Run the checks, those against the folder's earlier run among them. Nothing is written."""
    from launcher.checks.plan import check

    run = RunFolder(loaded.config.output)
    _refuse_unless_free(run, loaded, None, restart)
    earlier = earlier_plan(run, restart)
    checks = partial(
        check,
        loaded.config,
        topology=topology,
        place=loaded.place,
        earlier=earlier,
        older=loaded.kept is not None,
    )
    # This process may stay until the run ends, and torch with transformers takes 350 MiB.
    report = checks() if "torch" in sys.modules else forked.call(checks, "checking the run")
    _refuse_unless_free(run, loaded, report.plan, restart)
    note_kept(loaded, report)
    if extension.begins(run, loaded):
        extension.require_more_steps(run, loaded, report)
    elif run.exists() and not restart and (problem := repairs.result_to_replace(run)):
        report.warnings.append(f"{problem}, so the result is written anew from the checkpoint.")
    return report


def earlier_plan(run: RunFolder, restart: bool) -> Plan | None:
    return run.stored_plan() if run.exists() and not restart else None


@contextlib.contextmanager
def claimed(
    loaded: Loaded, report: "CheckReport", stages: list[Stage], restart: bool
) -> Iterator[list[Stage]]:
    """Store the run, and yield the stages that are left. The block writes the submission."""
    run = RunFolder(loaded.config.output)
    plan = report.plan.model_copy(update={"warnings": report.warnings})
    with locks.submitting(run):
        _refuse_unless_free(run, loaded, plan, restart)
        if run.exists():
            # Otherwise a copy would go on writing to the original's runs in the trackers.
            if StoredJobs.of(run).original and not restart:
                tracker_clients.forget(run)
            withdraw_waiting_jobs(run)
            if restart:
                _set_aside(run)
            else:
                repairs.mend(run)
            if extension.begins(run, loaded):
                extension.begin(run)
        left = [stage for stage in stages if not table.spec(stage).is_done(run, loaded.config)]
        if left:
            run.cancel_marker.unlink(missing_ok=True)
            pausing.lift(run)
            if "train" in left and not (run.saved_step() or run.result.exists()):
                _begin_again(run, loaded.config, plan)
            run.store(loaded.config, plan)
            cache_users.note(plan.data.cache, run.path)
            warnings.store(run)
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
    listed = [stage for stage in stages if stage in left or table.spec(stage).listed_when_done]
    return Submission(stages=listed, known_stages=table.names())


def _begin_again(run: RunFolder, config: Config, plan: Plan) -> None:
    repairs.forget_metrics(run)
    pausing.forget(run)
    length.withdraw_finish(run)
    with contextlib.suppress(InputError):  # There is no earlier run to compare with.
        changes = identity.changed_settings(run.config(), config)
        if changes or identity.changed_content(run.plan(), plan):
            tracker_clients.forget(run)


def _refuse_unless_free(run: RunFolder, loaded: Loaded, plan: Plan | None, restart: bool) -> None:
    if refuse_conflicts(run, loaded, plan, restart):
        raise AlreadyUnderWay


def refuse_conflicts(run: RunFolder, loaded: Loaded, plan: Plan | None, restart: bool) -> bool:
    """Raise what the folder has against this config. True if the same run is under way in it."""
    config, output = loaded.config, f"{loaded.place('output')}: output: {run.path}"
    if Series(run.path).exists():
        raise InputError(f"{output} is a series of runs. Use `retrain`, or choose another folder.")
    if SweepFolder(run.path).exists():
        raise InputError(
            f"{output} holds a sweep, and this config is one run. Choose another folder."
        )
    if (restart or not run.exists()) and (source := source_around(config)):
        raise InputError(
            f"{output} lies within {source}, so the run's own files would be read as rows. "
            "Choose a folder outside it, or name the data's files."
        )
    if taken := [str(path.relative_to(run.path)) for path in in_the_way(run, config, restart)]:
        names = ", ".join(taken[:5]) + f" and {len(taken) - 5} more" * (len(taken) > 5)
        raise InputError(
            f"{output} holds {names}. That is no run's result or record, and this run would "
            "overwrite or add to it. Move it away, or choose another folder."
        )
    if not run.exists():
        return False
    now = status(run, strict=True)
    if restart:
        _refuse_restart(run, now, plan)
        return False
    # Until something is saved, there is no result that a change could spoil.
    if now.active or run.saved_step() or run.result.exists() or run.merged.exists():
        changes = identity.changed_settings(run.config(), config)
        began_with = run.plan()
        changes += identity.changed_content(began_with, plan) if plan else []
        _refuse_changes(run, loaded, changes, now)
    if now.active:
        return True
    if extends := extension.begins(run, loaded):
        extension.require_checkpoints(run, loaded)
    _refuse_outputs(run, config, extends or length.is_extending(run))
    return False


def _refuse_changes(run: RunFolder, loaded: Loaded, changes: list[str], now: Status) -> None:
    free = extension.may_change(loaded.config)
    others = [one for one in changes if extension.key_of(one) not in free]
    if isinstance(loaded, extension.Extending):
        if changes and not others and now.active:
            raise InputError(
                f"--extend: {run.path} is {now.state}. Wait for its end, or `cancel` it, which "
                "saves a checkpoint. Then give this command again."
            )
        changes = others
    if not changes:
        return
    advice = [
        f"That would alter the result of the run in {run.path}. Undo it, choose another "
        "output, or give --restart, which sets that run aside and deletes nothing."
    ]
    is_length = any(
        extension.key_of(one) in extension.length_keys(loaded.config) for one in changes
    )
    if is_length and length.extension(run):
        advice.append(
            "The run was extended. Give the length that it has now to resume it, or a greater one "
            "with --extend."
        )
    elif is_length and not (Series.of(run) or SweepFolder.of(run)):
        ending = " To end it where it is, use `finish`." * (not loaded.config.federated)
        advice.append(f"To train it further with the new length, give `submit --extend`.{ending}")
    raise InputError(*(f"{loaded.place(extension.key_of(c))}: {c}" for c in changes), *advice)


def _refuse_outputs(run: RunFolder, config: Config, extends: bool) -> None:
    replaced = extends or repairs.result_to_replace(run)
    if config.export and os.path.lexists(run.exports):
        from launcher.exporting.output import jobs_of

        for job in jobs_of(run, config):
            if replaced or not (table.completed(run, "train") and job.done()):
                job.removable()
    if config.merges and os.path.lexists(run.merged):
        from launcher.merging import replacing, stage

        if replaced:
            replacing.decide_untrained(run)
        else:
            stage.refuse_obstacles(run, config)


def _refuse_restart(run: RunFolder, now: Status, plan: Plan | None) -> None:
    if now.active or locks.is_worked_on(run):
        state = now.state if now.active else "running"
        raise InputError(f"{run.path} is {state}. Cancel it before --restart.")
    real = RunFolder(run.path.resolve())
    if (series := Series.of(real)) and series.relies_on(real.path.name):
        raise InputError(
            f"{real.path.name} is or was the current model of the series {series.path}, and "
            "--restart would take it away. `retrain --force` trains a new one beside it."
        )
    if plan and (inside := _inputs_inside(run, plan)):
        raise InputError(f"{inside} is part of the run that --restart sets aside. Copy it out.")


def _inputs_inside(run: RunFolder, plan: Plan) -> Path | None:
    inputs = [pinned.path for pinned in plan.inputs]
    moved = entries(run)
    moved += [entry.resolve() for entry in moved if not entry.is_symlink()]
    inside = (
        p for p in inputs for name in (p, p.resolve()) if any(map(name.is_relative_to, moved))
    )
    return next(inside, None)


def _set_aside(run: RunFolder) -> None:
    places = (run.earlier / str(number) for number in itertools.count(1))
    place = next(place for place in places if not os.path.lexists(place))
    place.mkdir(parents=True)
    for entry in entries(run):
        shutil.move(entry, place / entry.name)
