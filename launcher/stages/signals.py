"""The signals that mean "save and stop"."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def on_stop_signals(handler: Callable[[int, FrameType | None], None]) -> dict[int, Any]:
    """Install the handler, and return those it replaced. Under nohup, SIGHUP stays ignored."""
    nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    wanted = (number for number in STOP_SIGNALS if not (nohup and number == signal.SIGHUP))
    return {number: signal.signal(number, handler) for number in wanted}


@dataclass
class Received:
    signals: list[int]

    @property
    def by_user(self) -> bool:
        return bool({signal.SIGINT, signal.SIGHUP} & set(self.signals))

    @property
    def impatient(self) -> bool:
        return self.signals.count(signal.SIGINT) > 1


@contextmanager
def noting_stop_signals() -> Iterator[Received]:
    received = Received([])
    replaced = on_stop_signals(lambda number, _: received.signals.append(number))
    try:
        yield received
    finally:
        for number, handler in replaced.items():
            signal.signal(number, handler)
