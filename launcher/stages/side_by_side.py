"""Training several runs in one job, each under its own supervisor and on its own share.

The job goes back into the queue once, when all of them have saved.
"""

import multiprocessing
import os
import signal
import sys
import time
from contextlib import suppress
from multiprocessing.process import BaseProcess

from launcher import forked
from launcher.cluster import slurm, topology
from launcher.cluster.shares import Share
from launcher.cluster.watch import TimeLimit
from launcher.config.slurm import SlurmConfig
from launcher.errors import InputError, RunError
from launcher.runs import faults
from launcher.runs.folder import RunFolder
from launcher.runs.records import Fault
from launcher.stages import execute, own_job
from launcher.stages.signals import noting_stop_signals
from launcher.stages.train import StageOutcome, train

_Busy = dict[int, tuple[RunFolder, BaseProcess]]
"""By share."""


def train_all(runs: list[RunFolder], job: str, width: int, owner: RunFolder, fresh: bool) -> bool:
    """Train them, `width` at a time. False if the job has to end first, or is back in the queue.

    No further run begins once `owner`, the folder that the job was queued for, is cancelled. In a
    `fresh` job the first runs begin however late it is, since the next job would be no better.
    """
    if not runs:
        return True
    waiting = list(runs)
    limit = TimeLimit(job, (runs[0].config().slurm or SlurmConfig()).stop_margin)
    busy: _Busy = {}
    leaving = ending = False
    told = 0.0
    with noting_stop_signals() as received:
        while busy or (waiting and not leaving):
            leaving |= _clear_ended(busy) or bool(received.signals)
            while waiting and not leaving and len(busy) < width:
                is_first = fresh and len(runs) - len(waiting) < width
                leaving = owner.is_cancelled() or (not is_first and _is_late(job, limit))
                if not leaving:
                    share = Share(min(set(range(width)) - set(busy)), width)
                    busy[share.number] = waiting[0], _start(waiting.pop(0), job, share)
            # Again and again, since a supervisor that has just started does not listen yet.
            if leaving and time.monotonic() - told > 2:
                told = time.monotonic()
                for _, process in busy.values():
                    os.kill(process.pid or 0, signal.SIGUSR2)
            # Without a grace time, this process may be killed before the ranks have saved.
            if signal.SIGTERM in received.signals and not ending:
                ending = True
                with suppress(slurm.SlurmError):
                    own_job.requeue_if_preempted(owner, job)
            time.sleep(0.1)
        if not any(run.record("train").state in ("pending", "running") for run in runs):
            return True
        now = own_job.ask(job)
        # Otherwise this would undo a scancel.
        wanted = now and (now.state == "RUNNING" or own_job.is_preempted(now))
        if wanted and not owner.is_cancelled() and (refusal := own_job.requeue(job)):
            print(f"Slurm would not requeue job {job}: {refusal}", flush=True)
    return False


def _is_late(job: str, limit: TimeLimit) -> bool:
    """A step that starts in a grace time gets no signal, and would be killed unwarned."""
    if limit.seconds_left() < min(limit.margin, limit.whole / 2):
        return True
    return bool((now := own_job.ask(job)) and now.preempted)


def _start(run: RunFolder, job: str, share: Share) -> BaseProcess:
    def supervise() -> None:
        for number in (signal.SIGTERM, signal.SIGUSR2):
            signal.signal(number, lambda *_: None)
        own_job.leave_requeue_to_parent()
        ranks = topology.planned(run.config())
        try:
            execute.foreground(run, lambda: train(run, ranks, job, share=share), job)
        except (InputError, RunError) as error:
            sys.exit(f"error: {error}")

    print(f"{run.path.name} begins, with its logs in {run.logs}", flush=True)
    process = multiprocessing.get_context("fork").Process(target=supervise)
    process.start()
    return process


def _clear_ended(busy: _Busy) -> bool:
    """Whether one of those that have ended wants to go on in the next job."""
    again = False
    for number, (run, process) in list(busy.items()):
        if process.exitcode is None:
            continue
        del busy[number]
        if run.exists() and run.record("train").state == "running":
            message = f"its supervisor {forked.ending(process.exitcode)}"
            fault = Fault(kind="lost", message=message, advice=faults.AGAIN)
            execute.note(run, "train", StageOutcome("failed", fault))
        record = run.record("train")
        again |= record.state == "pending" and run.exists()
        with suppress(OSError):
            print(f"{run.path.name}: {record.fault or record.state}", flush=True)
    return again
