"""Faults in prepare, merge and evaluate, at a random import or change to a file."""

import contextlib
import json
import os
import signal

import psutil

from tests.testbed import wait_until

KINDS = ("kill", "preempt", "signal", "kill the job")
IMPORTS = {"prepare": 2400, "merge": 4000, "evaluate": 500}
CHANGES = {"prepare": 22, "merge": 48, "evaluate": 12}
"""A few more than each stage makes. A trap that is not sprung before springs as the stage ends."""
SCORING_CHANGES = 60


class Traps:
    """The faults of one stage. The first trap is set at once, before the stage can start."""

    def __init__(self, run, stage, kinds, draw):
        self.run, self.stage, self.kinds = run, stage, kinds
        # The early ones come first, since a stage that got far may have nothing left to write.
        self.moments = sorted(self._moment(draw) for _ in kinds)
        self._set_next()

    def disturb(self):
        """Yields each kind that it has applied and taken from `kinds`, with the moment."""
        run = self.run
        while self.kinds:
            run.wait(lambda: self._caught() or self._is_past(), f"{self.stage} to be caught")
            if not (caught := self._caught()):
                return
            victim, kind = json.loads(caught.read_text()), self.kinds[0]
            if not _lives(victim["pid"]):  # A preemption that was meant for training came late.
                caught.unlink()
                continue
            self._set_next()
            starts = run.cluster.job(victim["job"])["Restarts"]
            self._strike(kind, victim)
            wait_until(lambda pid=victim["pid"]: not _lives(pid), f"{self.stage} to end", 90)
            caught.unlink()
            if kind == "kill the job" and not self._is_requeued(victim["job"], starts):
                assert run.status()["state"] == "failed", "a killed job does not show as failed"
                run.submit()
            yield self.kinds.pop(0), victim["where"]

    def _is_requeued(self, job, starts):
        """Slurm 24 requeues a job that was once preempted, however it ends. Others stay dead."""
        cluster = self.run.cluster

        def is_back():
            return cluster.job(job)["Restarts"] != starts

        wait_until(lambda: is_back() or not cluster.run("squeue", "--noheader"), "its end", pause=1)
        return is_back()

    def _caught(self):
        return next(self.run.folder.glob(f"caught-{self.stage}-*.json"), None)

    def _strike(self, kind, victim):
        if kind == "preempt":
            self.run.preempt()
        elif kind == "kill the job":
            self.run.cluster.kill_processes_of(victim["job"])
        else:
            os.kill(victim["pid"], signal.SIGKILL if kind == "kill" else signal.SIGTERM)

    def _moment(self, draw):
        if draw.random() < 0.25:
            return "loading", draw.randint(1, IMPORTS[self.stage])
        if self.stage == "evaluate" and draw.random() < 0.5:
            return "scoring", draw.randint(1, SCORING_CHANGES)
        return "writing", draw.randint(1, CHANGES[self.stage])

    def _set_next(self):
        trap = self.run.folder / f"trap-{self.stage}"
        if self.moments:
            trap.write_text(json.dumps(self.moments.pop(0)))
        else:
            trap.unlink(missing_ok=True)

    def _is_past(self):
        return self.run.state(self.stage) == "completed" or self.stage not in self.run.stages()


def _lives(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False
