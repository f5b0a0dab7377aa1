"""Carrying out a stage and recording its outcome, in a queued job or in the foreground."""

import contextlib
import os
import shlex
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from pathlib import Path

from launcher import events
from launcher.artifacts import hub
from launcher.cluster import environment, slurm, topology
from launcher.errors import InputError, RunError
from launcher.runs import faults, reserve, warnings
from launcher.runs.folder import RunFolder
from launcher.runs.records import Fault, Stage, State
from launcher.stages import table
from launcher.stages.cancelling import withdraw_waiting_jobs
from launcher.stages.own_job import requeued_at_the_limit
from launcher.stages.table import Supervisor
from launcher.stages.train import RESUME, StageOutcome, train


def job(folder: str, stage: Stage) -> None:
    """What a queued job calls."""
    # These would make submitit requeue or give up. Side stages just go on until they are killed,
    # for a job that exits in its grace time is not requeued.
    for number in (signal.SIGTERM, signal.SIGCONT, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)
    run, own = RunFolder(Path(folder)), os.environ["SLURM_JOB_ID"]
    _wait_until_responsible(run, stage, own)
    try:
        if not table.spec(stage).has_ranks:
            environment.settle_in(1)
        state = _recorded(run, stage, lambda: train(run, topology.planned(run.config()), own))
    except (InputError, RunError) as error:
        sys.exit(f"error: {error}")
    if state == "stopped" and run.cancel_marker.exists():
        slurm.cancel([own])
    if state != "completed":
        sys.exit(1)


def foreground(run: RunFolder, training: Supervisor, job_id: str | None) -> None:
    """Carry out the stages that no job was queued for. The caller holds the folder's lock."""
    submission = run.submission()
    run.logs.mkdir(exist_ok=True)
    for stage in submission.stages:
        if submission.jobs.get(stage) != job_id or run.record(stage).state == "completed":
            continue
        with contextlib.ExitStack() as stack:
            log = stack.enter_context(run.stage_log(stage).open("a", buffering=1))
            stack.enter_context(contextlib.redirect_stdout(log))
            if job_id and not table.spec(stage).has_ranks:
                stack.enter_context(requeued_at_the_limit(job_id))
            if _recorded(run, stage, training) != "completed":
                return


def _recorded(run: RunFolder, stage: Stage, training: Supervisor) -> State:
    with _staying_in_place(run, stage), events.listening(warnings.recorder(run)):
        outcome = _outcome(run, stage, training)
    if outcome.fault and outcome.state == "failed":
        outcome.fault.log = outcome.fault.log or str(run.stage_log(stage))
        _log(f"error: {outcome.fault}")
    _note(run, stage, outcome)
    if outcome.state in ("failed", "stopped"):
        withdraw_waiting_jobs(run, after=stage)
    return outcome.state


def _outcome(run: RunFolder, stage: Stage, training: Supervisor) -> StageOutcome:
    try:
        if run.cancel_marker.exists():
            return StageOutcome("stopped", Fault(kind="stop", message="cancelled", advice=RESUME))
        if outdated := faults.of_another_version(run.plan().launcher_version):
            return StageOutcome("failed", outdated)
        with reserve.held(run):
            _note(run, stage, StageOutcome("running"))
            _check_unchanged(run)
            return table.spec(stage).run(run, training)
    except KeyboardInterrupt:
        return StageOutcome("stopped", Fault(kind="stop", message="received SIGINT", advice=RESUME))
    except Exception as error:
        if run.exists() and not isinstance(error, InputError | RunError):
            _log(traceback.format_exc().rstrip())
        return StageOutcome("failed", faults.from_exception(error))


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
    _note(moved, stage, StageOutcome("stopped", Fault(kind="stop", message=message, advice=advice)))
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


def _note(run: RunFolder, stage: Stage, outcome: StageOutcome) -> None:
    record = run.record(stage)
    record.state, record.fault = outcome.state, outcome.fault
    run.write(stage, record)


def _wait_until_responsible(run: RunFolder, stage: Stage, own: str) -> None:
    """A job may start before its id is written down, or after another has taken its place."""
    deadline = time.monotonic() + 120
    while not (run.exists() and run.submission().jobs.get(stage) == own):
        if time.monotonic() > deadline:
            sys.exit(f"error: job {own} is not the {stage} job of {run.path}, so it does nothing")
        time.sleep(0.5)
