"""Calling a function in a fresh interpreter, so that the user's process stays as it was.

A workflow installs signal handlers, edits the environment, redirects stdout, forks, freezes the
garbage collector and imports torch. A notebook can bear none of that, and a fork of one that has
threads or CUDA may hang.
"""

import codecs
import os
import pickle
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, TypeVar, cast

from launcher import install
from launcher.api.reporting import PlainReporter
from launcher.errors import InputError, RunError, as_run_errors
from launcher.forked import ending

Result = TypeVar("Result")

_START = """
import sys
usual, sys.path[:] = sys.path[:], sys.argv[3:]
from launcher.api.isolated import serve
serve(int(sys.argv[1]), int(sys.argv[2]), usual)
"""
_LAST_CHANCE = 5
"""Seconds between the second Ctrl-C and the kill."""


def call(work: Callable[[], Result], what: str, reporter: PlainReporter) -> Result:
    """The result of `work`, which must be picklable, or its error. Its output goes to `reporter`.

    Ctrl-C is passed on, and is raised here once the child has ended.
    """
    # It has no name, so the secrets of a config cannot be left behind in it.
    with tempfile.TemporaryFile() as exchange:
        asked = exchange.write(pickle.dumps(work))
        exchange.flush()
        numbers = str(exchange.fileno()), str(os.getpid())
        child = subprocess.Popen(
            [sys.executable, "-P", "-u", "-c", _START, *numbers, *map(str, sys.path)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[exchange.fileno()],
            # Ctrl-C must arrive once: a second one tells training to stop without saving.
            start_new_session=True,
        )
        try:
            last_words = _relay(child, reporter)
        except BaseException:
            _stop(child, reporter)
            raise
        finally:
            cast(IO[bytes], child.stdout).close()
        exchange.seek(asked)
        if child.returncode or not (answer := exchange.read()):
            said = f" It said:\n{last_words}" if last_words and reporter.quiet else ""
            raise RunError(f"The process that was {what} {ending(child.returncode)}.{said}")
    if isinstance(outcome := pickle.loads(answer), Exception):
        raise outcome
    return cast(Result, outcome)


def _relay(child: "subprocess.Popen[bytes]", reporter: PlainReporter) -> str:
    """Pass on what the child writes until it has ended, and return the last of that."""
    pipe, last = cast(IO[bytes], child.stdout).fileno(), ""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    poll = select.poll()
    poll.register(pipe, select.POLLIN)
    # A process that the child left behind may keep the pipe open.
    while (running := child.poll() is None) or poll.poll(0):
        if running and not poll.poll(200):
            continue
        if not (chunk := os.read(pipe, 2**16)):
            break
        reporter.write(text := decoder.decode(chunk))
        last = (last + text)[-2000:]
    child.wait()
    return last.strip()


def _stop(child: "subprocess.Popen[bytes]", reporter: PlainReporter) -> None:
    """Do what Ctrl-C in a terminal does to a command."""
    try:
        _send(child, signal.SIGINT)
        reporter.say("Stopping. Training saves a checkpoint first, unless you interrupt again.")
        _relay(child, PlainReporter(quiet=True))
    except BaseException:
        _send(child, signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            child.wait(_LAST_CHANCE)
        raise
    finally:
        _send(child, signal.SIGKILL)
        child.wait()


def _send(child: "subprocess.Popen[bytes]", number: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(child.pid, number)


def serve(descriptor: int, parent: int, usual_path: list[str]) -> None:
    """The child's side: do the work in the file, and append the outcome."""
    os.set_inheritable(descriptor, False)
    # What the host ignores or blocks is inherited.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    threading.Thread(target=_stop_without, args=[parent], daemon=True).start()
    # Ranks and jobs must find this package too, if the host found it by editing `sys.path`.
    if (root := str(Path(__file__).parents[2])) not in usual_path:
        paths = filter(None, [root, os.environ.get("PYTHONPATH")])
        os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    with os.fdopen(descriptor, "r+b") as exchange:
        exchange.seek(0)
        work = pickle.loads(exchange.read())
        exchange.write(pickle.dumps(_outcome(work)))


def _outcome(work: Callable[[], object]) -> object:
    """Only the two plain kinds of error are sent, as others may not survive pickling."""
    try:
        with as_run_errors(), install.advising():
            return work()
    except InputError as error:
        return InputError(*error.problems)
    except (RunError, SystemExit) as error:
        return RunError(str(error).removeprefix("error: "))
    except Exception:
        return RunError(traceback.format_exc().rstrip())


def _stop_without(parent: int) -> None:
    """If the host is killed, as when a notebook's kernel is restarted, save and stop."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os.killpg(0, signal.SIGINT)
