"""Running a sweep on this machine, one trial after the other."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress

from launcher.cluster import topology
from launcher.cluster.standby import Standby
from launcher.errors import RunError
from launcher.runs import locks
from launcher.runs.folder import RunFolder
from launcher.runs.sweep import SweepFolder
from launcher.stages import execute
from launcher.stages.signals import STOP_SIGNALS
from launcher.stages.train import train
from launcher.sweeps import rounds
from launcher.sweeps.decision import Due, decide

_RANK = "launcher.stages.rank"

Watching = Callable[[RunFolder, int | None], AbstractContextManager[object]]
"""Shows a trial's progress towards a step, or to its end."""


def carry_out(sweep: SweepFolder, watching: Watching) -> None:
    """Until it is decided or stopped. The caller holds its lock, and asks its status afterwards."""
    tried: set[Due] = set()
    with _noting_stops() as told_to_stop, ExitStack() as stack:
        ahead = None
        while not (told_to_stop() or sweep.is_cancelled()):
            try:
                rounds.next_round(sweep)
            except RunError:  # All have failed.
                return
            decision = decide(sweep)
            if not decision.due:
                stack.close()
                if winner := sweep.winner():
                    _run(winner, None, Standby(_RANK, None), watching, won=True)
                return
            # One that is due again has lost its process. The others go on before that is told.
            if not (due := next((one for one in decision.due if one not in tried), None)):
                return
            tried.add(due)
            run = sweep.trial(due.name)
            ranks = topology.planned(run.config())
            own = ahead or stack.enter_context(Standby(_RANK, ranks))
            # The next trial's ranks import their libraries while this one trains.
            is_last = decision.due == [Due(due.name, None)]
            ahead = None if is_last else stack.enter_context(Standby(_RANK, ranks))
            _run(run, due.step, own, watching, won=False)


def _run(run: RunFolder, step: int | None, standby: Standby, watching: Watching, won: bool) -> None:
    with locks.working(run):
        if not (left := rounds.stages_left(run, won)):
            return
        config = run.config()
        standby.await_imports(config.engine.connect_timeout)
        run.write("submission", rounds.ready(run, left))
        ranks = topology.planned(config)
        with watching(run, step):
            execute.foreground(run, lambda: train(run, ranks, None, standby.start), None)


@contextmanager
def _noting_stops() -> Iterator[Callable[[], bool]]:
    """A trial's supervisor takes the signals, and may end as if none had come."""
    heard, spoken = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    before = signal.set_wakeup_fd(spoken, warn_on_full_buffer=False)

    def told_to_stop() -> bool:
        with suppress(BlockingIOError):
            return bool(set(os.read(heard, 2**16)) & set(STOP_SIGNALS))
        return False

    try:
        with suppress(KeyboardInterrupt):  # between two trials
            yield told_to_stop
    finally:
        signal.set_wakeup_fd(before)
        os.close(heard)
        os.close(spoken)
