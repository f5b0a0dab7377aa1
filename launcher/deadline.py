"""Ends users' code that hangs. It stays in the main thread, where it may set alarms of its own."""

import signal
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

_SIGNAL = signal.SIGVTALRM


class Overdue(BaseException):
    """It passes the user's `except Exception`."""

    def __init__(self, frames: list[traceback.FrameSummary]) -> None:
        self.frames = frames
        """Where the thread was, outermost first."""


@contextmanager
def within(seconds: float) -> Iterator[None]:
    """Raises `Overdue`, even if the code has caught that. Other threads get no deadline."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    end, done, raised = time.monotonic() + seconds, threading.Event(), list[Overdue]()

    def on_signal(_: int, frame: FrameType | None) -> None:
        if time.monotonic() >= end and not done.is_set():
            raised.append(Overdue(traceback.extract_stack(frame)))
            raise raised[-1]

    def wake(thread: int) -> None:
        while not done.wait(max(end - time.monotonic(), 0.1)):
            signal.pthread_kill(thread, _SIGNAL)

    # The thread ends a wait. The timer ends a computation that would never let that thread run.
    waker = threading.Thread(target=wake, args=[threading.get_ident()], daemon=True)
    before = signal.signal(_SIGNAL, on_signal)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds, 1)
    waker.start()
    try:
        with suppress(Overdue):
            yield
    finally:
        done.set()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        waker.join()
        signal.signal(_SIGNAL, before)
    if raised:
        raise raised[0]
