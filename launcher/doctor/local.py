"""The doctor's job on this machine. It has the same methods as a queued one."""

import signal
from concurrent.futures import Future, ThreadPoolExecutor

from launcher.doctor.folder import Scratch
from launcher.doctor.supervisor import Supervisor
from launcher.stages.signals import Received


class LocalJob:
    id = None

    def __init__(self, scratch: Scratch) -> None:
        self._received = Received([])
        self._supervisor = Supervisor(scratch, None, self._received)
        self._thread = ThreadPoolExecutor(1)
        self._work: Future[None] = Future()

    def start(self) -> None:
        self._work = self._thread.submit(self._supervisor.examine)

    def is_over(self) -> bool:
        if over := self._work.done():
            self._work.result()
        return over

    def close(self) -> None:
        self._received.signals += [signal.SIGINT] * 2  # Twice: there is nothing to save.
        self._thread.shutdown()
