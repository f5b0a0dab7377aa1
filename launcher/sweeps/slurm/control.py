"""Asking after a sweep's jobs, and ending them."""

import time
from pathlib import Path

from launcher import atomic
from launcher.runs.folder import RunFolder
from launcher.runs.sweep import SweepFolder
from launcher.stages import cancelling
from launcher.stages.status import status
from launcher.stages.stored_jobs import CannotTell, JobSurvey
from launcher.sweeps.slurm.chain import Chain


def include(survey: JobSurvey, folder: Path) -> None:
    """Make the survey's one question to Slurm cover this sweep's jobs."""
    sweep = SweepFolder(folder)
    if (chain := Chain.of(sweep)) and not chain.over:
        chain.jobs(sweep, survey)


def is_under_way(folder: Path, survey: JobSurvey | None = None) -> bool:
    """Whether a job of the sweep has something left to do. Raises CannotTell."""
    sweep = SweepFolder(folder)
    if not (chain := Chain.of(sweep)):
        return False
    if not chain.over:
        jobs = chain.jobs(sweep, survey)
        if any((job := jobs.find(one)) and job.alive for one in reversed(chain.ids)):
            return True
    winner = sweep.winner()
    if not (winner and set(winner.submission().jobs.values()) & set(chain.ids)):
        return False
    return status(winner, strict=True, survey=survey).active


def _open(sweep: SweepFolder) -> list[RunFolder]:
    """The trials whose records say that they are under way."""
    return [
        run
        for run in sweep.runs()
        if run.exists()
        and any(run.record(s).state in ("pending", "running") for s in run.submission().stages)
    ]


def cancel(folder: Path, force: bool = False, patience: float = 120) -> None:
    """End all jobs and trials. Those that train get `patience` seconds to save."""
    sweep = SweepFolder(folder)
    with sweep.submitting():  # No round begins meanwhile.
        chain, runs = Chain.of(sweep), _open(sweep)
        include(survey := JobSurvey(runs), folder)
        try:
            under_way = is_under_way(folder, survey) or sweep.is_worked_on()
        except CannotTell:
            if not force:
                raise
            under_way = True
        states = {run: status(run, survey=survey) for run in runs}
        if not (active := [run for run in runs if states[run].active]) and not under_way:
            return
        for marker in (sweep.cancel_marker, *(run.cancel_marker for run in active)):
            atomic.write_text(marker, "")
        # A supervisor takes the time that saving needs, which scancel would not leave it.
        saving = [r for r in active if (states[r].stage, states[r].state) == ("train", "running")]
        if chain:
            spared = {run.submission().jobs.get("train") for run in saving}
            chain.jobs(sweep, survey).cancel(set(chain.ids) - spared)
    deadline = time.monotonic() + patience
    for run in sorted(active, key=lambda run: run not in saving):
        if states[run].state == "pending" and states[run].stages[-1].job:
            cancelling.give_up(run, states[run].stage)
        else:
            cancelling.cancel(run, max(deadline - time.monotonic(), 0), force)
    with sweep.submitting():
        if chain and (now := Chain.of(sweep)) and now.origin == chain.origin:
            now.jobs(sweep).cancel(now.ids)
            now.over, now.turns = True, {}
            now.store(sweep)
    while sweep.is_worked_on() and time.monotonic() < deadline:
        time.sleep(0.2)
