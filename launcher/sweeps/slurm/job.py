"""What every job of a sweep does. The chain tells it which of them it is."""

import signal
import sys
import time
from pathlib import Path

from launcher import atomic
from launcher.cluster import slurm
from launcher.config import side_jobs
from launcher.errors import InputError, RunError
from launcher.runs import faults
from launcher.runs.folder import RunFolder
from launcher.runs.sweep import SweepFolder
from launcher.stages import cancelling, execute, own_job, side_by_side, step, table
from launcher.stages.status import status
from launcher.stages.stored_jobs import JobSurvey, began_marker
from launcher.sweeps.slurm import deciding
from launcher.sweeps.slurm.chain import Chain


def main(folder: str) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for number in (signal.SIGCONT, signal.SIGUSR2):  # These would make submitit requeue or give up.
        signal.signal(number, lambda *_: None)
    sweep, own = SweepFolder(Path(folder)), slurm.own_id()
    try:
        chain = _once_it_is_named(sweep, own)
        if sweep.is_cancelled():
            return
        atomic.write_text(began_marker(sweep.path, own), "")
        if own == chain.prepare:
            _catch_up(sweep, own, 0)
            _prepare(sweep.runs(), own, inline=False)
        else:
            numbers = (number for number, one in enumerate(chain.arrays) if own in one.tasks)
            _catch_up(sweep, own, array := next(numbers, len(chain.arrays)))
            fresh = True
            while array < len(chain.arrays) and _train_a_round(sweep, own, array, fresh):
                fresh = False
            _finish_winner(sweep, own, inline=array < len(chain.arrays))
    except (InputError, RunError) as error:
        sys.exit(f"error: {error}")
    own_job.stay_out_of_the_queue(own)


def _once_it_is_named(sweep: SweepFolder, own: str) -> Chain:
    """A job may start before its id is written down, or after others have taken its place."""
    deadline = time.monotonic() + (5 if own_job.was_restarted() else 300)
    while True:
        sweep.is_cancelled()  # This makes NFS look at the records again.
        if (chain := Chain.of(sweep)) and own in chain.ids and chain.jobs(sweep).is_this_job(own):
            return chain
        if time.monotonic() > deadline:
            raise RunError(f"job {own} is no job of the sweep {sweep.path}, so it does nothing")
        time.sleep(0.5)


def _current(sweep: SweepFolder, own: str) -> Chain:
    if (chain := Chain.of(sweep)) and own in chain.ids:
        return chain
    sys.exit(0)  # The sweep was submitted again, when nothing was left for this job to do.


def _trials(sweep: SweepFolder, chain: Chain) -> list[RunFolder]:
    runs = [sweep.trial(name) for name in chain.goals]
    for run in runs:
        run.is_cancelled()  # This makes NFS look at the records again.
    return runs


def _catch_up(sweep: SweepFolder, own: str, array: int) -> None:
    """Take the decision before this job, if the task that should have taken it has died."""
    pauses = slurm.pauses(60)
    while True:
        with sweep.submitting():
            chain = _current(sweep, own)
            if chain.over or chain.reached >= array or sweep.is_cancelled():
                return
            # One that a decision has handed over before it was cut short has not begun.
            runs = [
                run
                for run in _trials(sweep, chain)
                if run.submission().jobs.get("train") in chain.turns and _is_open(run)
            ]
            survey = JobSurvey(runs)
            # A preempted task may count as ended for a moment, until it has requeued itself.
            if not any(status(run, survey=survey).active for run in runs):
                for run in runs:
                    cancelling.settle(run)
                deciding.advance(sweep, chain, array, own)
                return
        time.sleep(next(pauses))


def _is_open(run: RunFolder) -> bool:
    return run.record("train").state in ("pending", "running")


def _train_a_round(sweep: SweepFolder, own: str, array: int, fresh: bool) -> bool:
    """Whether this task has taken a decision, which may have given it more to do."""
    chain = _current(sweep, own)
    if own not in chain.turns:
        return False
    runs = list(map(sweep.trial, chain.turns[own]))
    _prepare(runs, own, inline=True)
    runs, width = list(filter(_is_open, runs)), chain.arrays[array].side_by_side
    if not side_by_side.train_all(runs, own, width, RunFolder(sweep.path), fresh):
        sys.exit(1)
    with sweep.submitting():
        now = _current(sweep, own)
        if now != chain or sweep.is_cancelled() or any(map(_is_open, _trials(sweep, chain))):
            return False
        deciding.advance(sweep, chain, array + 1, own)
    return True


def _prepare(runs: list[RunFolder], own: str, inline: bool) -> None:
    """Fill each token cache that these trials lack. If that fails, so have its trials."""
    by_cache: dict[Path, list[RunFolder]] = {}
    for run in filter(_is_open, runs):
        by_cache.setdefault(run.plan().data.cache, []).append(run)
    for sharing in by_cache.values():
        run = sharing[0]
        config, plan = run.config(), run.plan()
        if not table.spec("prepare").wanted(config, plan):
            continue
        if faults.of_another_version(plan.launcher_version):  # Each trial says so itself.
            continue
        resources = (side_jobs.in_the_train_job if inline else side_jobs.of_small_job)(config)
        run.logs.mkdir(exist_ok=True)
        print(f"preparing the tokens, with the log {run.stage_log('prepare')}", flush=True)
        outcome = step.carry_out(run, "prepare", own, resources)
        if outcome.state == "running":  # Slurm has the job back.
            sys.exit(1)
        if outcome.fault and outcome.state == "failed":
            outcome.fault.log = str(run.stage_log("prepare"))
            print(f"error: {outcome.fault}", flush=True)
            # Another of them may have the settings that this one lacks for its rows.
            for one in sharing if table.spec("prepare").wanted(config, plan) else [run]:
                execute.note(one, "train", outcome)


def _finish_winner(sweep: SweepFolder, own: str, inline: bool) -> None:
    winner = sweep.winner() if _current(sweep, own).over else None
    if not (winner and (left := execute.unfinished(winner, own))):
        return
    print(f"{left[0]} begins, with the log {winner.stage_log(left[0])}", flush=True)
    with own_job.requeued_at_the_limit(own):
        execute.job(str(winner.path), left[0], inline)
