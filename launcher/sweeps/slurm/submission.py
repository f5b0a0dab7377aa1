"""Queueing all jobs of a sweep at once. A round's size is known before its trials are."""

from dataclasses import replace
from pathlib import Path

from launcher.cluster import admission, environment, jobs, slurm
from launcher.cluster.scripts import script
from launcher.config.sweep import SweepConfig
from launcher.errors import RunError
from launcher.runs.folder import RunFolder
from launcher.runs.records import Submission
from launcher.runs.sweep import SweepFolder
from launcher.stages import stored_jobs
from launcher.sweeps.slurm import deciding, job
from launcher.sweeps.slurm.chain import Array, Chain
from launcher.sweeps.slurm.layout import CheckedTrial, JobLayout, Planner

__all__ = ["CheckedTrial", "JobLayout", "lay_out", "queue", "scripts"]


def lay_out(
    folder: Path, trials: list[CheckedTrial], rounds: list[int], settings: SweepConfig
) -> JobLayout:
    """It asks Slurm what it would take, and writes nothing."""
    return Planner(folder, trials, rounds, settings).layout()


def scripts(layout: JobLayout) -> dict[str, str]:
    found: dict[str, str] = {}
    for name, request in layout.requests.items():
        after = ":".join(f"{one.upper().replace('-', '_')}_JOB_ID" for one in found) or None
        found[name] = script(replace(request, after=after))
    return found


def queue(layout: JobLayout) -> None:
    """It queues all jobs or none. The caller has stored the sweep, and holds its lock."""
    for request in layout.requests.values():
        admission.require_gpu_build(request.resources)
    taken = layout
    while True:
        try:
            return _queue_and_record(taken)
        except RunError as error:
            if not admission.is_one_job_too_many(error) or taken.size == 1:
                raise
        # The limit lies beyond the largest array, or another job has come first.
        taken = layout.planner.layout(room=taken.size // 2)
        layout.warnings += [text for text in taken.warnings if text not in layout.warnings]


def _queue_and_record(layout: JobLayout) -> None:
    sweep, wanted = SweepFolder(layout.planner.folder), layout.requests
    if not wanted:
        return
    cluster = environment.cluster_for(next(iter(wanted.values())).resources)
    queued: list[str] = []
    tasks: dict[str, list[str]] = {}
    try:
        for name, request in wanted.items():
            # After all of them, or cancelling a job that waits would start the next.
            after = ":".join(queued) or None
            queued.append(
                new := jobs.queue(replace(request, after=after), job.main, str(sweep.path))
            )
            tasks[name] = (
                [f"{new}_{n}" for n in range(request.array)] if request.array > 1 else [new]
            )
        noted = Submission(stages=[])
        noted.jobs = {task: task for some in tasks.values() for task in some}
        stored_jobs.note_origin(RunFolder(sweep.path), noted, cluster)
        assert noted.origin
        chain = Chain(
            origin=noted.origin.model_copy(update={"sweep": sweep.path}),
            prepare=tasks["prepare"][0] if layout.prepare else None,
            arrays=[
                Array(tasks=tasks[f"round-{number}"], side_by_side=one.side_by_side)
                for number, one in enumerate(layout.rounds, 1)
            ],
            later={stage: tasks[stage][0] for stage in layout.later},
        )
        deciding.advance(sweep, chain, 0, None)
    except BaseException:
        slurm.cancel(queued, cluster)
        raise
