"""Faults in the train stage, at random moments by the clock."""

import contextlib
import os
import signal
import time

from tests.testbed import wait_until

KINDS = ("preempt", "kill", "time limit", "freeze", "kill while saving", "signal")
SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "signal": signal.SIGTERM}
SHORT, LONG = 3, 60
"""Time limits in minutes. The short one leaves one minute before the run's stop margin."""


def disturb(run, kinds, draw):
    """Yields each kind that it has applied and taken from `kinds`, with the moment."""
    while kinds:
        is_waiting = run.cluster.job(run.jobs()["train"])["JobState"] != "RUNNING"
        # A job learns its limit as it starts, so that fault is for one that is in the queue anyway.
        kind = max(kinds, key=lambda kind: (kind == "time limit") == is_waiting)
        if kind == "time limit":
            moment = _run_out_of_time(run, is_waiting)
        else:
            moment = _strike(run, kind, draw)
        if moment:
            kinds.remove(kind)
            yield kind, moment
        if _is_trained(run):
            return


def _is_trained(run):
    return (run.path / "adapter").exists()


class _Attempt:
    """The first attempt after `ended` others, once its ranks have started."""

    def __init__(self, run, ended):
        self.run, self.number = run, ended + 1
        run.wait(lambda: _is_trained(run) or len(run.attempts()) > ended, "an attempt")
        self.wait(lambda: self.pid(0) and self.pid(1), "the ranks")

    def is_over(self):
        later = self.run.attempts()[self.number - 1 :]
        return _is_trained(self.run) or len(later) > 1 or later[0]["ended"] is not None

    def wait(self, condition, what):
        self.run.wait(lambda: self.is_over() or condition(), what)

    def wait_for_steps(self, count):
        self.wait(lambda: self.steps() >= count, "training")

    def fault(self):
        self.wait(lambda: False, "the attempt to end")
        return not _is_trained(self.run) and self.run.attempts()[self.number - 1]["fault"]

    def steps(self):
        log = self.run.path / "logs" / f"train.attempt-{self.number}.rank-0.log"
        return log.read_text().count("  step ") if log.exists() else 0

    def pid(self, rank):
        return self.run.heartbeat(self.number, rank).get("pid")

    def signal(self, rank, number):
        with contextlib.suppress(ProcessLookupError):
            if not self.is_over():
                os.kill(self.pid(rank), number)
                return True
        return False


def _ended(run):
    attempts = run.attempts()
    return len(attempts) - bool(attempts and attempts[-1]["ended"] is None)


def _strike(run, kind, draw):
    attempt, rank = _Attempt(run, _ended(run)), draw.randrange(2)
    if kind != "kill while saving" and draw.random() < 0.25:
        time.sleep(draw.uniform(0, 4))
    else:
        attempt.wait_for_steps(draw.randint(1, 8))
        time.sleep(draw.uniform(0, 0.2))
    moment = f"at step {run.step()}" if attempt.steps() else "while loading"
    if attempt.is_over():
        return None
    if kind == "preempt":
        struck = run.preempt()
    elif kind == "kill while saving":
        struck = run.kill_while_saving()
    else:
        struck = attempt.signal(rank, SIGNALS[kind])
    if not (struck and (fault := attempt.fault())):
        return None
    if fault["kind"] == "stop":
        _wait_for_the_requeue(run)
    return moment


def _run_out_of_time(run, is_waiting):
    job = run.jobs()["train"]
    if not is_waiting:
        run.cluster.run("scontrol", "requeue", job)
    wait_until(lambda: run.cluster.job(job)["JobState"] != "COMPLETING", "the requeue", pause=0.5)
    run.cluster.run("scontrol", "update", f"JobId={job}", f"TimeLimit={SHORT}")
    attempt = _Attempt(run, len(run.attempts()))
    while not attempt.is_over():  # Slow the run down until the limit comes.
        attempt.wait_for_steps(attempt.steps() + 1)
        if attempt.signal(0, signal.SIGSTOP):
            time.sleep(5)
            attempt.signal(0, signal.SIGCONT)
    fault = attempt.fault()
    run.cluster.run("scontrol", "update", f"JobId={job}", f"TimeLimit={LONG}")
    if not (fault and "time limit" in fault["message"]):
        return None
    _wait_for_the_requeue(run)
    return f"at step {run.step()}" if attempt.steps() else "while loading"


def _wait_for_the_requeue(run):
    job = run.jobs()["train"]
    wait_until(lambda: run.cluster.job(job)["JobState"] != "RUNNING", "the requeue", pause=0.5)
