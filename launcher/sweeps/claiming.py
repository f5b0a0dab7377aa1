"""Taking a sweep's folder over: as a new sweep, to continue the one in it, or in its place."""

import itertools
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from launcher import atomic
from launcher.config.schema import Config
from launcher.errors import InputError, RunError
from launcher.runs import cache_users, identity, locks, pausing, stored
from launcher.runs.folder import RunFolder
from launcher.runs.records import Fault
from launcher.runs.sweep import SweepFolder, SweepRecord, Trial
from launcher.series.folder import Series
from launcher.stages import claim
from launcher.stages.status import status
from launcher.sweeps import scores
from launcher.sweeps.loading import LoadedSweep, LoadedTrial, stop_if_any
from launcher.sweeps.status import is_under_way

if TYPE_CHECKING:
    from launcher.checks.report import CheckReport
    from launcher.sweeps.checking import SweepReport

_WAITS = "its sweep has not given it a turn"


def refuse_conflicts(sweep: LoadedSweep, report: "SweepReport | None", restart: bool) -> None:
    """Raise what the folder has against this config."""
    folder = sweep.folder
    _refuse_other_content(folder, f"{sweep.swept.place('output')}: output: {folder.path}")
    if restart and folder.exists():
        _refuse_restart(folder, report)
    plans = [one.plan for one in report.reports] if report else [None] * len(sweep.trials)
    problems = {}
    for trial, plan in zip(sweep.trials, plans, strict=True):
        try:
            claim.refuse_conflicts(trial.run, trial.loaded, plan, restart)
        except InputError as error:
            problems[trial.name] = error.problems
    stop_if_any(problems, len(sweep.trials))
    if report and not restart:
        _refuse_missed_rungs(sweep, report.record)


def _refuse_missed_rungs(sweep: LoadedSweep, record: SweepRecord) -> None:
    for trial in record.trials:
        for step in trial.rungs:
            if scores.at(sweep.folder, trial, step, record.metric) == "unscored":
                raise InputError(
                    f"{sweep.swept.place('sweep.halving')}: sweep.halving: has a rung at step "
                    f"{step}, which the trial {trial.name} has passed without being measured. "
                    "Undo it, choose another output, or give --restart, which sets that sweep "
                    "aside and deletes nothing."
                )


def _refuse_other_content(folder: SweepFolder, output: str) -> None:
    if RunFolder(folder.path).exists() or Series(folder.path).exists():
        what = "a single run" if RunFolder(folder.path).exists() else "a series of runs"
        raise InputError(
            f"{output} holds {what}, and this config is a sweep. Choose another folder."
        )
    folders = [folder.trials, folder.logs, folder.state, folder.path / ".locks"]
    taken = [path for path in folders if os.path.lexists(path) and not path.is_dir()]
    if not folder.exists():
        inside = (p for own in (folder.logs, folder.state) for p in own.glob("*"))
        taken += (p for p in inside if p.name != stored.SPARE and not p.match(atomic.PARTIAL))
    if os.path.lexists(folder.best) and not folder.winner():
        taken.append(folder.best)
    if taken:
        names = ", ".join(str(path.relative_to(folder.path)) for path in taken[:5])
        raise InputError(
            f"{output} holds {names}. That is no sweep's record or link, and this sweep would "
            "overwrite or add to it. Move it away, or choose another folder."
        )


def _refuse_restart(folder: SweepFolder, report: "SweepReport | None") -> None:
    runs = (run for run in map(RunFolder, folder.trials.glob("*/")) if run.exists())
    if is_under_way(folder) or any(status(run, strict=True).active for run in runs):
        raise InputError(f"{folder.path} is under way. Cancel it before --restart.")
    for plan in (one.plan for one in report.reports) if report else ():
        for pinned in plan.inputs:
            if pinned.path.resolve().is_relative_to(folder.trials.resolve()):
                raise InputError(
                    f"{pinned.path} is part of the sweep that --restart sets aside. Copy it out."
                )


def store(sweep: LoadedSweep, report: "SweepReport", restart: bool) -> None:
    """Write the record and the trials. The caller holds the lock of a sweep that is at rest."""
    folder, record = sweep.folder, report.record
    refuse_conflicts(sweep, report, restart)
    if restart and folder.exists():
        _set_aside(folder)
    for trial in sweep.trials:
        if trial.run.exists() and status(trial.run, strict=True).active:
            raise RunError(
                f"The trial {trial.run.path} is under way by itself, so nothing was changed. Wait "
                "for it or cancel it, and give the same command again."
            )
    for trial, entry in zip(sweep.trials, record.trials, strict=True):
        if (failure := scores.failure(trial.run)) and not failure.is_divergence:
            entry.retried = failure.time
    folder.store(record)
    folder.cancel_marker.unlink(missing_ok=True)
    for trial, entry, own in zip(sweep.trials, record.trials, report.reports, strict=True):
        _store_trial(trial, entry, own)


def _store_trial(trial: LoadedTrial, entry: Trial, report: "CheckReport") -> None:
    """It is left as it has ended, until a round takes it."""
    run, config = trial.run, trial.loaded.config
    ending, pause = run.record("train"), pausing.requested(run)
    has_ended = ending.state in ("stopped", "failed") and not _has_changed(trial, report)
    run.cancel_marker.unlink(missing_ok=True)
    if has_ended and not run.saved_step():  # A claim would take away the metrics that it has.
        with locks.submitting(run):
            _update(run, config, report)
            pausing.pause_at(run, pause.step, pause.reason, entry.rungs)
        return
    with claim.claimed(trial.loaded, report, ["train"], restart=False) as left:
        if not left:
            _update(run, config, report)
            return
        if not has_ended:
            ending = run.record("train")
            ending.state, ending.fault = "stopped", Fault(kind="stop", message=_WAITS)
        run.write("train", ending)
        pausing.pause_at(run, pause.step, pause.reason, entry.rungs)
        run.write("submission", claim.submission_of(["train"], left))


def _has_changed(trial: LoadedTrial, report: "CheckReport") -> bool:
    """That is allowed until it has saved a step."""
    with suppress(InputError):
        changes = identity.changed_settings(trial.run.config(), trial.loaded.config)
        return bool(changes or identity.changed_content(trial.run.plan(), report.plan))
    return True


def _update(run: RunFolder, config: Config, report: "CheckReport") -> None:
    """Store what may differ without changing the result, such as the winner's `merge`."""
    before, plan = run.config(), report.plan.model_copy(update={"warnings": report.warnings})
    if before.evaluate != config.evaluate:
        stored.remove(run.record_file("evaluate"))
        kept = [stage for stage in run.submission().stages if stage != "evaluate"]
        run.write("submission", run.submission().model_copy(update={"stages": kept}))
    same = before.model_dump(mode="json") == config.model_dump(mode="json")
    if not (same and run.plan().launcher_version == plan.launcher_version):
        run.store(config, plan)
        cache_users.note(plan.data.cache, run.path)


def _set_aside(folder: SweepFolder) -> None:
    places = (folder.path / "earlier" / str(number) for number in itertools.count(1))
    place = next(place for place in places if not os.path.lexists(place))
    place.mkdir(parents=True)
    # `state` is last, so that a folder which was half set aside still counts as a sweep.
    own: list[Path] = [folder.best, folder.trials, folder.logs, folder.path / "report.html"]
    for entry in filter(os.path.lexists, [*own, folder.state]):
        shutil.move(entry, place / entry.name)
