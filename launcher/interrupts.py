"""Ctrl-C ends a command without a traceback, whatever the command was doing."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

EXIT_CODE = 130
"""The shell's, which typer uses too."""


@contextmanager
def quiet() -> Iterator[None]:
    """An import that is interrupted may raise anything, so the signal itself is noted."""
    interrupted = False

    def interrupt(*_: object) -> None:
        nonlocal interrupted
        interrupted = True
        raise KeyboardInterrupt

    def unraisable(event: "sys.UnraisableHookArgs") -> None:
        if event.exc_type is KeyboardInterrupt:  # It arose in a finalizer, where it would be lost.
            threading.Timer(0.01, os.kill, [os.getpid(), signal.SIGINT]).start()
        else:
            sys.__unraisablehook__(event)

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, interrupt)
        sys.unraisablehook = unraisable
    try:
        yield
    except SystemExit:
        raise
    except BaseException:
        if not interrupted:
            raise
        sys.exit(EXIT_CODE)
