"""Work in a child process, so that what it imports leaves this one's memory with it."""

import multiprocessing
import os
import signal
import threading
import traceback
from collections.abc import Callable
from typing import NoReturn, TypeVar, cast

from launcher.errors import InputError, RunError

Result = TypeVar("Result")


def call(work: Callable[[], Result], what: str) -> Result:
    """The child's result, or its exception."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def serve() -> None:
        bind_to_parent()
        if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
            signal.signal(signal.SIGINT, _interrupt_once)
        try:
            signal.pthread_sigmask(signal.SIG_SETMASK, usual)
            sender.send(work())
        except (InputError, RunError, KeyboardInterrupt) as error:
            sender.send(error)
        # Not every library's exceptions can be pickled.
        except OSError as error:
            sender.send(error if type(error).__module__ == "builtins" else OSError(str(error)))
        except BaseException as error:
            sender.send(RuntimeError("".join(traceback.format_exception(error))))

    child = context.Process(target=serve)
    with receiver:
        # A Ctrl-C must wait until this process can hand it on.
        usual = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            with sender:
                child.start()
        except BaseException:
            signal.pthread_sigmask(signal.SIG_SETMASK, usual)
            raise
        try:
            signal.pthread_sigmask(signal.SIG_SETMASK, usual)
            outcome = receiver.recv()
        except EOFError:
            child.join()
            raise RunError(f"The process that was {what} {ending(child.exitcode or 0)}.") from None
        except KeyboardInterrupt:
            os.kill(cast(int, child.pid), signal.SIGINT)
            child.join(5)  # It may have something to clear away.
            raise
        finally:
            child.kill()
            child.join()
    if isinstance(outcome, BaseException):
        raise outcome
    return cast(Result, outcome)


def _interrupt_once(*_: object) -> NoReturn:
    """Ctrl-C comes twice: from the terminal, and from the parent."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    raise KeyboardInterrupt


def ending(code: int) -> str:
    """How a process with this exit code ended, as the rest of a sentence."""
    if code == -signal.SIGKILL:
        return "was killed, perhaps for memory"
    return f"was killed: {signal.strsignal(-code)}" if code < 0 else f"exited with {code}"


def bind_to_parent() -> None:
    """A child that outlived a killed parent might wait for ever, and hold the cache's lock."""

    def end_with(parent: multiprocessing.process.BaseProcess) -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=end_with, args=[multiprocessing.parent_process()], daemon=True).start()
