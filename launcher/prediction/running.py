"""Seeing a prepared prediction to its end, with ranks on this machine or in a job."""

import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path

from pydantic import BaseModel

from launcher.cluster import environment, jobs, slurm
from launcher.cluster.admission import fitted
from launcher.cluster.ranks import LocalRanks, Ranks, SrunRanks
from launcher.cluster.scripts import JobRequest
from launcher.cluster.watch import TimeLimit
from launcher.errors import RunError
from launcher.prediction.folder import PredictionFolder, PredictionTask, Results
from launcher.runs import logs, stored
from launcher.runs.records import Fault
from launcher.stages import own_job

OnProgress = Callable[[int], None]
"""Is given the number of sequences that are done."""
_AGAIN = "Give the same command again to resume."
_JOB_NAME = "launcher-predict"
_BEFORE_THE_LIMIT = 20
"""Seconds before its time limit at which a job goes back into the queue."""


class QueuedPrediction(BaseModel):
    job: str
    cluster: str | None


def here(folder: PredictionFolder, task: PredictionTask, on_progress: OnProgress) -> None:
    results, topology = Results(folder).refreshed(), folder.records.plan().topology
    assert topology
    if len(results.places) < task.sequences:
        ranks = LocalRanks(_arguments(folder), topology, folder.rank_log)
        _watch(folder, task, ranks, results, on_progress)
    results.write_output(task)


def queue(folder: PredictionFolder, memory: int, warn: Callable[[str], None]) -> str:
    config, topology = folder.records.config(), folder.records.plan().topology
    assert config.slurm and topology
    request = JobRequest(
        _JOB_NAME,
        config.slurm,
        folder.job_log,
        topology.nodes,
        topology.ranks_per_node,
        cpus=2,
        memory=memory,
        requeue=config.slurm.requeue,
        supervises=True,
    )
    request, warnings = fitted(request, "predict")
    for warning in warnings:
        warn(warning)
    job_id = jobs.queue(request, job, str(folder.path))
    cluster = environment.cluster_for(config.slurm)
    folder.records.write("job", QueuedPrediction(job=job_id, cluster=cluster))
    return job_id


def live_job(folder: PredictionFolder) -> str | None:
    """Slurm may have given its id to another job since."""
    if not (queued := folder.records.read("job", QueuedPrediction)):
        return None
    found = slurm.patiently(lambda: slurm.job(queued.job, queued.cluster))
    is_ours = found and found.fields.get("JobName") == _JOB_NAME
    return queued.job if found and found.alive and is_ours else None


def follow(folder: PredictionFolder, job_id: str, on_progress: OnProgress) -> None:
    """Until the job has written the output. Raises if it ends without."""
    results, pauses, ask_at = Results(folder), slurm.pauses(longest=60), 0.0
    while _is_unfinished(folder):
        on_progress(len(results.refreshed().places))
        if time.monotonic() > ask_at:
            ask_at = time.monotonic() + next(pauses)
            if not live_job(folder) and _is_unfinished(folder):
                said = logs.last_lines(folder.job_log)
                cause = [
                    line.removeprefix("error: ") for line in said if line.startswith("error: ")
                ]
                ended = f"Job {job_id} ended without the output."
                raise RunError(
                    " ".join([ended, *(cause[-1:] or [_AGAIN]), f"See {folder.job_log}."])
                )
        time.sleep(0.5)


def _is_unfinished(folder: PredictionFolder) -> bool:
    return folder.records.holds(folder.rows)


def job(path: str) -> None:
    """What the job's batch script calls."""
    folder, own = PredictionFolder(Path(path)), slurm.own_id()
    # Slurm 24 starts a job again that was once preempted.
    if not ((task := folder.task()) and _is_unfinished(folder)):
        return
    config, plan = folder.records.config(), folder.records.plan()
    assert config.slurm and plan.topology
    # These would make submitit requeue or give up.
    for number in (signal.SIGTERM, signal.SIGCONT, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)
    results, limit = Results(folder).refreshed(), TimeLimit(own, None)
    before, may_requeue = len(results.places), config.slurm.requeue

    def on_progress(done: int) -> None:
        if may_requeue and done > before and limit.seconds_left() < _BEFORE_THE_LIMIT:
            raise _OutOfTime

    try:
        if before < task.sequences:
            ranks = SrunRanks(_arguments(folder), plan.topology, folder.rank_log, config.slurm)
            _watch(folder, task, ranks, results, on_progress)
        results.write_output(task)
    except _OutOfTime:
        sys.exit(f"error: the time is up. {own_job.requeue(own) or 'The job is requeued.'}")
    except (RunError, OSError) as error:
        if may_requeue and (now := own_job.ask(own)) and own_job.is_preempted(now):
            own_job.requeue(own)
        sys.exit(f"error: {error}")


class _OutOfTime(Exception):
    pass


def _arguments(folder: PredictionFolder) -> list[str]:
    """Of a new attempt, for which the last one's words must not be taken."""
    stored.remove(folder.records.record_file("fault"))
    for log in folder.records.logs.glob(folder.rank_log("*").name):
        log.unlink()
    return ["-u", "-m", "launcher.prediction.rank", str(folder.path)]


def _watch(
    folder: PredictionFolder,
    task: PredictionTask,
    ranks: Ranks,
    results: Results,
    on_progress: OnProgress,
) -> None:
    try:
        while ranks.running() and not ranks.first_death():
            on_progress(len(results.refreshed().places))
            time.sleep(0.2)
        death = ranks.first_death()
    finally:
        ranks.kill()
    # A shared disk may show another node's last lines late.
    for _ in range(1 if death else 60):
        if len(results.refreshed().places) == task.sequences:
            return
        time.sleep(not death)
    if fault := folder.records.read("fault", Fault):
        advice = "Lower --batch-size, and what is done stays." * (fault.kind == "memory")
        raise RunError(f"{fault.message} {advice or f'See {fault.log}.'}")
    how = f"A rank died: {death.how}." if death else "The ranks ended before their work was done."
    raise RunError(f"{how} {_AGAIN}")
