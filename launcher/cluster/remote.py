"""Calling a function in an interpreter that a command starts, as in a container.

The two sides share only the standard streams, since a runtime may close other descriptors and hide
the temporary folder. The request may hold secrets, so it is never in a file or an argument. Stdin
stays open while the caller waits, which tells the far side when to give up. The far side is
`python -m launcher.cluster.remote VERSION`.
"""

import base64
import codecs
import io
import os
import pickle
import select
import signal
import subprocess
import sys
import termios
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePath
from typing import IO, Any, TypeVar, cast

from launcher import install, secrets
from launcher.errors import InputError, RunError
from launcher.forked import ending
from launcher.version import __version__

Result = TypeVar("Result")

MODULE = "launcher.cluster.remote"
_STARTED, _ANSWER = b"\0launcher started ", b"\0launcher answers "
_SILENCE = 20
"""Seconds after which what a slow runtime says is shown, as when it pulls an image."""
_TO_CLEAR_UP = 5

is_far_side = False


class NotStarted(Exception):
    """The command ended before the launcher ran in it. `said` is the last that it wrote."""

    def __init__(self, code: int, said: str) -> None:
        lines = [line.strip() for line in secrets.masked(said).splitlines() if line.strip()]
        self.code, self.said = code, lines[-3:]


class NoRequest(Exception):
    """The command does not pass its standard input on."""


class OtherVersion(Exception):
    """Its argument is the far side's version."""


def call(
    python: Sequence[str], variables: Mapping[str, str], work: Callable[[], Result], what: str
) -> Result:
    """The result of `work`, which must be picklable, or its error. It prints to our stderr."""
    messages, far_end = _like_stderr()
    try:
        child = subprocess.Popen(
            [*python, "-u", "-m", MODULE, __version__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=far_end,
            env=variables,
            start_new_session=True,
            bufsize=0,
        )
    except OSError as error:
        os.close(messages)
        raise NotStarted(127, f"{python[0]}: {error.strerror}") from None
    finally:
        os.close(far_end)
    stdin, stdout = cast(IO[bytes], child.stdin), cast(IO[bytes], child.stdout)
    try:
        written, held = _listen(child, messages, _packed(work))
    finally:
        stdin.close()
        with suppress(subprocess.TimeoutExpired):
            child.wait(_TO_CLEAR_UP + 1)
        if child.poll() is None:
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()
        stdout.close()
        os.close(messages)
    if (version := _after(_STARTED, written)) is None:
        raise NotStarted(child.returncode, written.decode(errors="replace") + held)
    if version.decode() != __version__:
        raise OtherVersion(version.decode())
    if (answer := _after(_ANSWER, written)) is None:
        raise RunError(f"The process that was {what} {ending(child.returncode)}.")
    if isinstance(outcome := pickle.loads(base64.b64decode(answer)), BaseException):
        raise outcome
    return cast(Result, outcome)


def _like_stderr() -> tuple[int, int]:
    """A terminal if we have one, so that a download shows its progress."""
    with suppress(OSError, ValueError, AttributeError, termios.error):
        size = termios.tcgetwinsize(sys.stderr.fileno())
        near, far = os.openpty()
        termios.tcsetwinsize(far, size)
        return near, far
    return os.pipe()


def _listen(child: "subprocess.Popen[bytes]", messages: int, request: bytes) -> tuple[bytes, str]:
    """Its stdout, and its stderr up to the launcher's start, which may explain a failure."""
    stdin, stdout = (cast(IO[bytes], pipe).fileno() for pipe in (child.stdin, child.stdout))
    os.set_blocking(stdin, False)
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    written, held, began, reading = b"", "", time.monotonic(), [stdout, messages]
    while reading:
        # A process that the command left behind may keep the pipes open.
        running = child.poll() is None
        ready, room, _ = select.select(reading, [stdin] * bool(request), [], 0.2 * running)
        if not (ready or running):
            break
        if room:
            try:
                request = request[os.write(stdin, request) :]
            except BrokenPipeError:
                request = b""
        for pipe in sorted(ready, key=lambda one: one != stdout):
            chunk = b""
            with suppress(OSError):  # A terminal ends with an error.
                chunk = os.read(pipe, 2**16)
            if not chunk:
                reading.remove(pipe)
            elif pipe == stdout:
                written += chunk
            else:
                text = decoder.decode(chunk)
                held = (held + text)[-4000:]
                if _STARTED in written or time.monotonic() - began > _SILENCE:
                    print(text, end="", file=sys.stderr, flush=True)
    return written, held


def _after(mark: bytes, written: bytes) -> bytes | None:
    line, is_whole, _ = written.partition(mark)[2].partition(b"\n")
    return line.strip() if is_whole else None


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # The two Pythons may differ, and 3.13 keeps this class in a module of its own.
        return (_path, (str(value),)) if isinstance(value, PurePath) else NotImplemented


def _path(text: str) -> Path:
    return Path(text)


def _packed(value: object) -> bytes:
    _Pickler(buffer := io.BytesIO(), protocol=5).dump(value)
    return base64.b64encode(buffer.getvalue()) + b"\n"


def serve(version: str) -> None:
    """The far side."""
    global is_far_side
    is_far_side = True
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    answers.write(_STARTED + __version__.encode() + b"\n")
    answers.flush()
    if version == __version__:
        outcome = _outcome(requests)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        answers.write(_ANSWER + _packed(outcome))
        answers.flush()
    sys.stdout.flush()
    os._exit(0)  # Tearing torch down would keep the caller waiting.


def _outcome(requests: IO[bytes]) -> object:
    """Only plain kinds of error are sent, as the caller may lack the library of another."""
    try:
        if not (request := requests.readline()):
            return NoRequest()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=_stop_at_the_end, args=[requests.fileno()], daemon=True).start()
        return pickle.loads(base64.b64decode(request))()
    except InputError as error:
        return InputError(*error.problems)
    except RunError as error:
        return RunError(str(error))
    except KeyboardInterrupt:
        return KeyboardInterrupt()
    except Exception as error:
        if isinstance(error, OSError):
            return error if type(error).__module__ == "builtins" else OSError(str(error))
        if isinstance(error, ImportError) and (name := (error.name or "").partition(".")[0]):
            large = " the whole launcher (`pip install .`)" if name in install.LARGE else " it"
            return InputError(
                f"slurm.python: {sys.executable} cannot import {name} ({error}). Install{large} "
                "there."
            )
        return RuntimeError(traceback.format_exc())


def _stop_at_the_end(requests: int) -> None:
    """The caller was interrupted or killed. A signal might not get through the runtime."""
    os.read(requests, 1)
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(_TO_CLEAR_UP)
    os._exit(1)


if __name__ == "__main__":
    from launcher.cluster import remote  # Pickles name this module so.

    remote.serve(sys.argv[1])
