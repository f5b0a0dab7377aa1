"""The step between two rounds: it gives the trials that go on to the jobs that wait for them.

It needs no job of its own, and queues none, which many sites forbid on their nodes. The task that
ends a round takes it. If that one dies first, the next job to start does.
"""

from contextlib import suppress

from launcher.cluster import slurm
from launcher.errors import RunError
from launcher.runs.folder import RunFolder
from launcher.runs.records import Stage
from launcher.runs.sweep import SweepFolder
from launcher.sweeps import rounds
from launcher.sweeps.decision import Due, decide
from launcher.sweeps.slurm.chain import Chain


def advance(sweep: SweepFolder, chain: Chain, array: int, own: str | None) -> None:
    """Begin the next round in that array. Past the last, the task `own` has to train it alone.

    The caller holds the sweep's lock, and no trial is at work.
    """
    due, waiting = decide(sweep).due, set(chain.tasks_from(chain.reached + 1))
    tasks = chain.arrays[array].tasks if array < len(chain.arrays) else []
    here = [own] if own in chain.tasks_from(0) and own else []
    try:
        if stuck := _stuck(sweep, chain, due, bool(tasks or here)):
            raise RunError(
                f"The trial {stuck} has neither come to its rung nor failed by its own fault, so "
                "the sweep cannot judge it. Give the same command again to resume."
            )
        runs = rounds.next_round(sweep)
    except RunError:
        _end(sweep, chain, waiting | set(chain.later.values()), own)
        raise
    if not runs:
        taken = _crown(sweep, chain, next(iter(here or tasks), None))
        _end(sweep, chain, (waiting | set(chain.later.values())) - taken, own)
        return
    chain.reached, takers = min(array, len(chain.arrays) - 1), tasks or here
    # Tasks are filled before another is begun, since each holds GPUs for so many trials.
    takers = takers[: -(-len(runs) // chain.arrays[chain.reached].side_by_side)]
    turns = {task: runs[number :: len(takers)] for number, task in enumerate(takers)}
    for task, own_runs in turns.items():
        for run in own_runs:
            _hand_over(run, chain, {"train": task}, shared=True)
    chain.repeated = [one.name for one in due if _is_repeated(chain, one)]
    chain.goals = {one.name: one.step for one in due}
    chain.turns = {task: [run.path.name for run in its] for task, its in turns.items()}
    chain.store(sweep)
    if own:
        print(f"the next round trains {', '.join(chain.goals)}", flush=True)
    _withdraw(sweep, chain, set(tasks) - set(takers), own)


def _is_repeated(chain: Chain, due: Due) -> bool:
    return (due.name, due.step) in chain.goals.items()


def _stuck(sweep: SweepFolder, chain: Chain, due: list[Due], has_job: bool) -> str | None:
    """A trial whose job was lost gets one more turn. For a stopped one that would undo scancel."""
    for one in due:
        lost = sweep.trial(one.name).record("train").state != "stopped"
        if not has_job or (_is_repeated(chain, one) and (one.name in chain.repeated or not lost)):
            return one.name
    return None


def _crown(sweep: SweepFolder, chain: Chain, host: str | None) -> set[str]:
    """Give the winner the jobs of its stages, and return those."""
    if not (winner := sweep.winner()):
        return set()
    left = rounds.stages_left(winner, won=True)
    jobs = {stage: job for stage in left if (job := chain.later.get(stage, host))}
    if jobs:
        _hand_over(winner, chain, jobs, shared=False)
    return set(jobs.values())


def _hand_over(run: RunFolder, chain: Chain, jobs: dict[Stage, str], shared: bool) -> None:
    submission = rounds.ready(run, list(jobs))
    marks = {job: chain.origin.jobs[job] for job in jobs.values() if job in chain.origin.jobs}
    own = {"folder": run.path, "inode": run.path.stat().st_ino, "jobs": marks}
    submission.jobs, submission.shared = jobs, shared
    submission.origin = chain.origin.model_copy(update=own)
    run.write("submission", submission)


def _end(sweep: SweepFolder, chain: Chain, needless: set[str], own: str | None) -> None:
    chain.over, chain.turns = True, {}
    chain.store(sweep)
    if own and (winner := sweep.winner()):
        print(f"{winner.path.name} has won", flush=True)
    _withdraw(sweep, chain, needless, own)


def _withdraw(sweep: SweepFolder, chain: Chain, needless: set[str], own: str | None) -> None:
    with suppress(slurm.SlurmError):  # They would do nothing if they ran.
        chain.jobs(sweep).cancel(needless - {own or ""})
