"""Watching the ranks of one attempt until they end, and finding out why they did."""

import re
import signal
import time
from collections.abc import Callable

from launcher.cluster.ranks import Death, Ranks
from launcher.cluster.watch import HangWatch, TimeLimit
from launcher.config.schema import Config
from launcher.runs import faults, length, logs, metrics
from launcher.runs.attempts import Mailbox
from launcher.runs.folder import RunFolder
from launcher.runs.records import Attempt, Fault
from launcher.stages.signals import STOP_SIGNALS, Received

_LAST_WORDS = 1.5
"""Seconds for the other ranks to write their account, or their stacks, before they are killed."""
_TO_REQUEUE = 5
"""Seconds before the time limit at which waiting for a checkpoint would lose the job."""


def supervise(
    run: RunFolder,
    config: Config,
    attempt: Attempt,
    ranks: Ranks,
    received: Received,
    limit: TimeLimit | None,
) -> Fault | None:
    """The cause of the attempt's end, or None if it finished the training."""
    mailbox = Mailbox.of(run, attempt.number)
    hangs = HangWatch(mailbox, attempt, config.train.hang_timeout, config.engine.connect_timeout)
    reason_to_stop = _stop_reasons(run, received, limit)
    stop = hang = None
    try:
        while ranks.running() and not ranks.first_death() and not received.impatient:
            if not stop and (stop := reason_to_stop()):
                ranks.ask_to_stop()
            if limit and limit.seconds_left() < _TO_REQUEUE:
                break
            if hang := hangs.fault():
                ranks.dump_stacks()
                break
            time.sleep(0.1)
        deadline = time.monotonic() + _LAST_WORDS
        while ranks.running() and time.monotonic() < deadline:
            time.sleep(0.1)
        death = ranks.first_death()
    finally:
        ranks.kill()
    if run.exists() and length.is_trained(run):
        return None
    fault = hang or _cause(run, attempt, mailbox, death, stop or reason_to_stop())
    log = run.rank_log(attempt.number, fault.rank or 0)
    fault.log = str(log if log.exists() else run.rank_log(attempt.number, "all"))
    return fault


def _stop_reasons(
    run: RunFolder, received: Received, limit: TimeLimit | None
) -> Callable[[], Fault | None]:
    looked, step_seconds, cancelled = 0.0, 0.0, False

    def reason() -> Fault | None:
        nonlocal looked, step_seconds, cancelled
        if time.monotonic() - looked > 2:
            looked, cancelled = time.monotonic(), run.is_cancelled() or not run.exists()
            step_seconds = metrics.progress(run.metrics).seconds_per_step or 0 if limit else 0
        if cancelled:
            return Fault(kind="stop", message="cancelled")
        if received.signals:
            name = signal.Signals(received.signals[0]).name
            return Fault(kind="stop", message=f"received {name}")
        # The step that is under way ends first, so it must fit too.
        if limit and limit.seconds_left() < limit.margin + step_seconds:
            return Fault(
                kind="stop",
                message="the job's time limit is near",
                advice="Raise slurm.time, or slurm.stop_margin if saving takes long.",
            )
        return None

    return reason


def _cause(
    run: RunFolder, attempt: Attempt, mailbox: Mailbox, death: Death | None, stop: Fault | None
) -> Fault:
    accounts = mailbox.faults()
    if accounts and accounts[0].kind not in ("stop", "communication"):
        return accounts[0]
    if stop:
        return stop
    # Slurm sends SIGTERM to the survivors, and their collectives fail: both are only echoes.
    if death and death.rank not in {account.rank for account in accounts}:
        return _silent_death(run, attempt, death, started=bool(mailbox.heartbeats()))
    if accounts:
        return accounts[0]
    return Fault(kind="error", message="the ranks ended without saving a result")


def _silent_death(run: RunFolder, attempt: Attempt, death: Death, started: bool) -> Fault:
    if death.rank is None:
        away = re.search(
            "(?i)node fail|communicat|launch failed|timed out|connect|abort", death.how
        )
        advice = None if started or away else "Check slurm.srun and slurm.python."
        return Fault(kind="error" if advice else "node", message=death.how, advice=advice)
    said = logs.last_lines(run.rank_log(attempt.number, death.rank))
    if death.how in {signal.strsignal(number) for number in STOP_SIGNALS}:
        fault = Fault(kind="stop", message=f"a signal came as it started: {death.how}")
    elif death.by_signal and (aborted := _abort_message(said)):
        fault = faults.from_text(aborted)
        fault.kind = "killed" if fault.kind == "error" else fault.kind
    elif death.by_signal:
        advice = "If the node ran out of memory, raise slurm.memory."
        fault = Fault(kind="killed", message=f"its process died: {death.how}", advice=advice)
    else:
        fault = faults.from_text(": ".join([death.how, *said[-1:]]))
    fault.rank, fault.node = death.rank, attempt.node_of(death.rank)
    return fault


def _abort_message(log: list[str]) -> str | None:
    """NCCL's watchdog thread ends the process with a C++ exception that Python never sees."""
    return next((line.partition("what():")[2].strip() for line in log if "what():" in line), None)
