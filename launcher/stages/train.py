"""The train stage's supervisor: it starts the ranks, and decides what follows when they end.

It imports no torch, so it is there to take signals from the first second of a job.
"""

import contextlib
import itertools
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from launcher import events
from launcher.cluster import slurm
from launcher.cluster.ranks import LocalRanks, LogPath, Ranks, SrunRanks
from launcher.cluster.shares import WHOLE, Share
from launcher.cluster.watch import TimeLimit
from launcher.config.slurm import Resources, SlurmConfig
from launcher.runs import length, metrics, pausing, reserve
from launcher.runs.attempts import Mailbox
from launcher.runs.folder import RunFolder, Setup
from launcher.runs.plan import Topology
from launcher.runs.records import Attempt, Fault, StageRecord, State
from launcher.stages import out_of_memory, own_job
from launcher.stages.attempt import supervise
from launcher.stages.signals import Received, noting_stop_signals

RESUME = "Give the same command again to resume from the last checkpoint."
_TAKEN = {True: "preempted", False: "ended by Slurm"}
_MOST_WITHOUT_PROGRESS = 20
_RETRIED = ("killed", "hang", "communication")


@dataclass(frozen=True)
class StageOutcome:
    """`pending` means that Slurm has the job back, or has ended it."""

    state: State
    fault: Fault | None = None


_StartHere = Callable[[Sequence[str], Topology, LogPath], Ranks]


def train(
    run: RunFolder,
    topology: Topology,
    job: str | None,
    start_here: _StartHere = LocalRanks,
    share: Share = WHOLE,
) -> StageOutcome:
    """Train in the Slurm job `job`, or without one on this machine."""
    config = run.config()
    resources = config.slurm or SlurmConfig()
    nodes = slurm.node_names() if job else [socket.gethostname()]
    limit = TimeLimit(job, resources.stop_margin) if job else None
    with noting_stop_signals() as received, contextlib.ExitStack() as stack:
        if job:
            stack.enter_context(own_job.requeued_at_once(run, job, received))
        while not length.is_trained(run):
            if paused := pausing.reached(run):
                return StageOutcome("stopped", paused)
            if stuck := _no_progress(run, config.train.retries):
                return StageOutcome("failed", stuck)
            attempt = begin_attempt(run, topology, nodes, job)
            ranks = _start(run, attempt, resources, start_here, share)
            fault = supervise(run, config, attempt, ranks, received, limit)
            if outcome := end_attempt(run, fault, received):
                return outcome
    return StageOutcome("completed")


def begin_attempt(run: RunFolder, topology: Topology, nodes: list[str], job: str | None) -> Attempt:
    record = run.record("train")
    attempt = Attempt(
        number=next(n for n in itertools.count(len(record.attempts) + 1) if _is_free(run, n)),
        job=job,
        layout=topology,
        nodes=nodes,
        from_step=run.saved_step(),
    )
    if last := next(reversed(_counted(record)), None):
        attempt.token_budget = last.token_budget
        attempt.activation_checkpointing = last.activation_checkpointing
        attempt.tiled_mlp, attempt.offloaded_layers = last.tiled_mlp, last.offloaded_layers
        attempt.engine = last.engine
        ran_out = last.fault and last.fault.kind == "memory"
        if ran_out and (changes := out_of_memory.lower(run, last, attempt)):
            events.warn(changes)
    record.attempts.append(attempt)
    run.write("train", record)
    Mailbox.of(run, attempt.number).open(attempt)
    reserve.hold(run)
    _say(f"attempt {attempt.number} starts on {', '.join(nodes)}")
    return attempt


def end_attempt(run: RunFolder, fault: Fault | None, received: Received) -> StageOutcome | None:
    """Record how the attempt ended. None asks for another attempt in the same job."""
    reserve.release(run)
    if not run.exists():  # It was moved, and a record would bring its old folder back.
        return StageOutcome("stopped")
    record = run.record("train")
    attempt = record.attempts[-1]
    job = own_job.ask(attempt.job) if attempt.job and fault else None
    taken = job is not None and (job.state != "RUNNING" or job.preempted)
    if job and fault and taken and fault.kind not in ("input", "error", "memory"):
        fault = Fault(kind="stop", message=_TAKEN[job.preempted])
    paused = fault and pausing.reached(run)
    fault = paused or fault
    attempt.ended, attempt.fault = time.time(), fault
    run.write("train", record)
    _say_peak_memory(run)
    if fault is None:
        # A callback can still fail when it hears that the result is published.
        late = [one for one in Mailbox.of(run, attempt.number).faults() if one.kind == "input"]
        if not late:
            return StageOutcome("completed")
        advice = "The result is published. Give the same command again to go on without that call."
        return StageOutcome("failed", late[0].model_copy(update={"advice": advice}))
    _say(f"attempt {attempt.number} ended at step {run.saved_step()}: {fault}")

    if paused:
        return StageOutcome("stopped", paused)
    if run.is_cancelled():
        return StageOutcome("stopped", Fault(kind="stop", message="cancelled", advice=RESUME))
    no_way_out = fault.kind == "memory" and not out_of_memory.next_strategy(run, attempt)
    if fault.kind in ("input", "error") or no_way_out:
        return StageOutcome("failed", fault)
    if job and job.state != "RUNNING":
        if attempt.job and own_job.is_preempted(job):  # Otherwise this would undo a scancel.
            own_job.requeue(attempt.job)
        return StageOutcome("pending", fault)
    if received.by_user or (fault.kind == "stop" and not attempt.job):
        return StageOutcome("stopped", fault.model_copy(update={"advice": RESUME}))
    if stuck := _no_progress(run, run.config().train.retries):
        return StageOutcome("failed", stuck)
    # Restarting in place saves queueing, but two attempts without progress point to the nodes.
    without_progress = [
        a.fault for a in _counted(record) if a.fault and a.from_step >= run.saved_step()
    ]
    twice = [earlier.kind in _RETRIED for earlier in without_progress[-2:]] == [True, True]
    if attempt.job and (taken or twice or fault.kind in ("stop", "node")):
        # Exiting instead would end the job for good, or count towards MaxBatchRequeue.
        if (refusal := own_job.requeue(attempt.job)) is None:
            return StageOutcome("pending", fault)
        if taken or fault.kind == "stop":
            message = f"{fault}, and Slurm would not requeue the job ({refusal})"
            return StageOutcome("stopped", Fault(kind="stop", message=message, advice=RESUME))
    return None


def _is_free(run: RunFolder, attempt: int) -> bool:
    """A record that was lost must not make an attempt read or add to the files of another."""
    logs = run.logs.glob(run.rank_log(attempt, "*").name)
    return not (Mailbox.of(run, attempt).path.exists() or any(logs))


def _start(
    run: RunFolder, attempt: Attempt, resources: Resources, start_here: _StartHere, share: Share
) -> Ranks:
    arguments = ["-u", "-m", "launcher.stages.rank", str(run.path), str(attempt.number)]
    log = partial(run.rank_log, attempt.number)
    if attempt.job:
        return SrunRanks(arguments, attempt.layout, log, resources, share)
    return start_here(arguments, attempt.layout, log)


def _no_progress(run: RunFolder, retries: int) -> Fault | None:
    """The fault to give up with, if one more attempt would be one retry too many."""
    attempts, saved = _counted(run.record("train")), run.saved_step()
    without_progress = [_ending(attempt) for attempt in attempts if attempt.from_step >= saved]
    useful = [_ending(attempt) for attempt in attempts if attempt.from_step < saved]
    # Preemption says nothing against the run, so it has a wider bound. So has running out of
    # memory: there is soon nothing left to lower.
    failures = [
        f for f in without_progress if f.kind != "memory" and f.message not in _TAKEN.values()
    ]
    failures += [fault for fault in useful[-1:] if fault.kind not in ("stop", "memory")]
    if len(failures) > retries:
        why = f"after {retries} retries (train.retries)" + " that saved no new step" * bool(retries)
    elif len(without_progress) > max(retries, _MOST_WITHOUT_PROGRESS):
        why = f"after {len(without_progress)} attempts in a row that saved no new step"
    else:
        return None
    last = _ending(attempts[-1])
    return last.model_copy(update={"message": f"{last.message}; gave up at step {saved} {why}"})


def _ending(attempt: Attempt) -> Fault:
    return attempt.fault or Fault(kind="lost", message="the job ended without a word")


def _say_peak_memory(run: RunFolder) -> None:
    if (peak := metrics.progress(run.metrics).peak_memory) and (setup := run.read("setup", Setup)):
        _say(f"peak memory: {metrics.beside_estimate(peak, setup.estimated_memory)}")


def _counted(record: StageRecord) -> list[Attempt]:
    return record.attempts[record.earlier_attempts :]


def _say(text: str) -> None:
    print(text, flush=True)
