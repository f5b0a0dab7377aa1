"""Carrying out a stage and recording its outcome, in a queued job or in the foreground."""

import contextlib
import os
import shlex
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from launcher import events
from launcher.artifacts import hub
from launcher.cluster import slurm, topology
from launcher.config import side_jobs
from launcher.errors import InputError, RunError
from launcher.runs import faults, reserve, warnings
from launcher.runs.folder import RunFolder
from launcher.runs.records import Fault, Stage, State
from launcher.stages import own_job, step, table
from launcher.stages.cancelling import settle, withdraw_waiting_jobs
from launcher.stages.status import status
from launcher.stages.stored_jobs import CannotTell, StoredJobs
from launcher.stages.train import RESUME, StageOutcome, train

Supervisor = Callable[[], StageOutcome]
"""Starts the ranks in the way that suits this job, and sees them to their end."""


@dataclass(frozen=True)
class _Place:
    """Where stages are carried out."""

    training: Supervisor
    job: str | None
    inline: bool
    """Whether the job has training's resources, and not those of a stage without ranks."""
    steps: bool = True
    """Whether this process may call srun. A rank of another launcher is inside a step itself."""


def job(folder: str, stage: Stage, inline: bool = False) -> None:
    """What a queued job's batch script calls, for that stage and the others that have its id."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    run, own = RunFolder(Path(folder)), slurm.own_id()
    _wait_until_responsible(run, stage, own)
    # These would make submitit requeue or give up.
    for number in (signal.SIGTERM, signal.SIGCONT, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)
    if not (left := unfinished(run, own)):  # Slurm 24 starts a job again that was once preempted.
        return
    if run.record(left[0]).state in ("failed", "stopped"):
        sys.exit(1)
    place = _Place(
        lambda: train(run, topology.planned(run.config()), own),
        own,
        inline or table.spec(stage).has_ranks,
    )
    try:
        state = _carried_out(run, place) if _is_due(run, left[0], own) else "stopped"
    except (InputError, RunError) as error:
        sys.exit(f"error: {error}")
    if state == "completed":
        _prevent_delay(run, own)
        return
    if state == "stopped" and (run.is_cancelled() or run.record(left[0]).state == "pending"):
        slurm.cancel([own])
    sys.exit(1)


def foreground(
    run: RunFolder, training: Supervisor, job_id: str | None, steps: bool = True
) -> None:
    """Carry out the stages that no job was queued for. The caller holds the folder's lock."""
    _carried_out(run, _Place(training, job_id, inline=True, steps=steps))


def unfinished(run: RunFolder, job_id: str | None) -> list[Stage]:
    """The stages of that job, or of none, that have not completed."""
    submission = run.submission()
    own = (stage for stage in submission.stages if submission.jobs.get(stage) == job_id)
    return [stage for stage in own if not table.completed(run, stage)]


def _is_due(run: RunFolder, stage: Stage, own: str) -> bool:
    """Slurm starts a job however the earlier ones ended, since its word on that can be wrong."""
    stages = run.submission().stages
    run.is_cancelled()  # This makes NFS look at the records again.
    before = next((s for s in stages[: stages.index(stage)] if not table.completed(run, s)), None)
    if not before:
        return True
    message = f"{before} has not finished, so {stage} does not start"
    _log(message)
    settle(run)  # Slurm may still know what became of that job.
    if status(run).active and _is_responsible(run, stage, own):
        note(
            run,
            stage,
            StageOutcome("failed", Fault(kind="error", message=message, advice=faults.AGAIN)),
        )
        withdraw_waiting_jobs(run, after=stage)
        sys.exit(1)
    return False


def _prevent_delay(run: RunFolder, own: str) -> None:
    """Slurm 24 and 25 take a job that was once preempted for preempted again when it ends.

    Under PreemptMode=REQUEUE it would wait for all its nodes once more, and the next job with it.
    """
    jobs = StoredJobs.of(run)
    ids = list(dict.fromkeys(filter(None, map(jobs.submission.jobs.get, jobs.submission.stages))))
    if own not in ids:
        return
    earlier, later = ids[: ids.index(own)], ids[ids.index(own) + 1 :]
    with contextlib.suppress(slurm.SlurmError, CannotTell):
        found = (jobs.find(one) for one in earlier if one != jobs.submission.borrowed)
        jobs.cancel(one.id for one in found if one and one.state == "PENDING")
        if later and own_job.was_restarted() and (waiting := jobs.find(later[0])):
            slurm.command("scontrol", "update", f"JobId={waiting.handle}", "Dependency=")


def _carried_out(run: RunFolder, place: _Place) -> State:
    run.logs.mkdir(exist_ok=True)
    borrowed = run.submission().borrowed == place.job
    for number, stage in enumerate(unfinished(run, place.job)):
        with contextlib.ExitStack() as stack:
            log = stack.enter_context(run.stage_log(stage).open("a", buffering=1))
            stack.enter_context(contextlib.redirect_stdout(log))
            # The first stage of a queued job would have no more time in the next.
            if place.job and not table.spec(stage).has_ranks and (number or borrowed):
                stack.enter_context(own_job.requeued_at_the_limit(place.job))
            if (state := _recorded(run, stage, place)) != "completed":
                return state
    return "completed"


def _recorded(run: RunFolder, stage: Stage, place: _Place) -> State:
    with _staying_in_place(run, stage), events.listening(warnings.recorder(run)):
        outcome = _outcome(run, stage, place)
    if outcome.fault and outcome.state == "failed":
        outcome.fault.log = outcome.fault.log or str(run.stage_log(stage))
        _log(f"error: {outcome.fault}")
    note(run, stage, outcome)
    if outcome.state in ("failed", "stopped"):
        withdraw_waiting_jobs(run, after=stage)
    return outcome.state


def _outcome(run: RunFolder, stage: Stage, place: _Place) -> StageOutcome:
    try:
        if run.is_cancelled():
            return StageOutcome("stopped", Fault(kind="stop", message="cancelled", advice=RESUME))
        if outdated := faults.of_another_version(run.plan().launcher_version):
            return StageOutcome("failed", outdated)
        with reserve.held(run):
            note(run, stage, StageOutcome("running"))
            _check_unchanged(run)
            return _done(run, stage, place)
    except KeyboardInterrupt:
        return StageOutcome("stopped", Fault(kind="stop", message="received SIGINT", advice=RESUME))
    except Exception as error:
        if run.exists() and not isinstance(error, InputError | RunError):
            _log(traceback.format_exc().rstrip())
        return StageOutcome("failed", faults.from_exception(error))


def _done(run: RunFolder, stage: Stage, place: _Place) -> StageOutcome:
    spec, config = table.spec(stage), run.config()
    for earlier in spec.needs:
        lacks = table.spec(earlier).is_lacking(run)
        if lacks and (outcome := _done(run, earlier, place)).state != "completed":
            return outcome
    if place.job and place.steps and not spec.has_ranks:
        resources = side_jobs.in_the_train_job(config) if place.inline else spec.resources(config)
        return step.carry_out(run, stage, place.job, resources)
    spec.work(run)
    if not spec.has_ranks:
        return StageOutcome("completed")
    from launcher.training import trackers

    with trackers.following(run) as ending:
        outcome = place.training()
        ending.state = outcome.state
    return outcome


@contextlib.contextmanager
def _staying_in_place(run: RunFolder, stage: Stage) -> Iterator[None]:
    """Ranks and queued jobs know the folder by its path, so a run that is renamed must stop."""
    handle = os.open(run.path, os.O_RDONLY)
    try:
        yield
        moved = RunFolder(Path(f"/proc/self/fd/{handle}").readlink())
    finally:
        os.close(handle)
    if run.exists():
        return
    if not moved.exists():
        raise RunError(f"{run.path} was deleted while its run was under way.")
    message = f"the run was moved from {run.path} while it was under way"
    advice = f"Submit it with {shlex.quote(f'output={moved.path}')} to resume."
    reserve.release(moved)
    note(moved, stage, StageOutcome("stopped", Fault(kind="stop", message=message, advice=advice)))
    withdraw_waiting_jobs(moved, after=stage)
    raise RunError(f"{message}, so it has stopped. {advice}")


def _log(text: str) -> None:
    with contextlib.suppress(OSError):  # The disk may be full, and the record matters more.
        print(text, flush=True)


def _check_unchanged(run: RunFolder) -> None:
    plan = run.plan()
    for key, pinned in (("model.name", plan.model), ("adapter.init_from", plan.init_from)):
        if pinned and hub.has_changed(pinned, key=key, adapter=pinned is plan.init_from):
            raise InputError(f"{key}: {pinned.path} has changed since the run was submitted.")
        if pinned and not pinned.digest and hub.digest(pinned):
            run.write("plan", plan)


def note(run: RunFolder, stage: Stage, outcome: StageOutcome) -> None:
    record = run.record(stage)
    record.state, record.fault = outcome.state, outcome.fault
    run.write(stage, record)


def _wait_until_responsible(run: RunFolder, stage: Stage, own: str) -> None:
    """A job may start before its id is written down, or after another has taken its place."""
    deadline = time.monotonic() + (5 if own_job.was_restarted() else 120)
    while not _is_responsible(run, stage, own):
        if time.monotonic() > deadline:
            sys.exit(f"error: job {own} is not the {stage} job of {run.path}, so it does nothing")
        time.sleep(0.5)


def _is_responsible(run: RunFolder, stage: Stage, own: str) -> bool:
    jobs = StoredJobs.of(run) if run.exists() else None
    return bool(jobs and jobs.submission.jobs.get(stage) == own and jobs.is_this_job(own))
