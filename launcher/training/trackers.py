"""A follower of metrics.jsonl for each tracker: `python -m launcher.training.trackers RUN NAME`.

Each is a process of its own, where it can crash or hang without training noticing. Its stdin
brings the training's outcome at the end, or closes if the job is killed.
"""

import multiprocessing
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from launcher import events, install, secrets
from launcher.cluster import prefix
from launcher.runs.folder import RunFolder
from launcher.runs.records import State
from launcher.training.tracker_clients import CLIENTS, lines_of

PATIENCE = 60
"""Seconds that trackers get to send the rest, once training has ended."""
_LAST_PAUSES = (1, 2, 4, 8)
"""Seconds between the tries that are left by then."""


@dataclass
class TrackedOutcome:
    state: State = "completed"


@contextmanager
def following(run: RunFolder) -> Iterator[TrackedOutcome]:
    """The block trains, and notes how that ended."""
    followers = {}
    for name in run.config().trackers.names:
        line, far_end = socket.socketpair()
        try:
            with far_end, (run.logs / f"{name}.log").open("ab") as log:
                command = [*_python(run, name), "-m", __name__, str(run.path), name]
                process = subprocess.Popen(
                    command, stdin=far_end.fileno(), stdout=log, stderr=log, start_new_session=True
                )
            followers[name] = process, line
        except OSError as error:
            line.close()
            events.warn(f"{name} could not be started: {error}")
    ending = TrackedOutcome()
    try:
        yield ending
    except BaseException as error:
        ending.state = "failed" if isinstance(error, Exception) else "stopped"
        raise
    finally:
        deadline = time.monotonic() + PATIENCE
        for _, line in followers.values():
            with line, suppress(OSError):
                line.sendall(ending.state.encode())
        for name, (process, _) in followers.items():
            try:
                process.wait(max(1, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
            if process.wait():
                events.warn(f"{name} lacks some metrics; see {run.logs / name}.log")


def _python(run: RunFolder, name: str) -> list[str]:
    """This one if it has the tracker's package, and otherwise the job's."""
    resources = run.config().slurm
    if resources and not prefix.is_own(resources) and install.missing((name,)):
        return prefix.one_task(resources)
    return [sys.executable]


def _from_stdin() -> socket.socket:
    """Through srun or a runtime it is a pipe, from which a word could be read only once."""
    line, near_end = socket.socketpair()
    threading.Thread(
        target=lambda: near_end.sendall(os.read(0, 64) or b"stopped"), daemon=True
    ).start()
    return line


def _follow(run: RunFolder, name: str, line: socket.socket) -> None:
    """Try until all is sent. Each try is a new process, as a client that failed may stay broken."""
    pause, last_pauses = 1, list(_LAST_PAUSES)
    while True:
        client = multiprocessing.get_context("fork").Process(target=_send, args=(run, name, line))
        client.start()
        client.join()
        if not client.exitcode:
            return
        if not _outcome(line, pause):
            pause = min(2 * pause, 60)
        elif last_pauses:
            time.sleep(last_pauses.pop(0))
        else:
            sys.exit(1)


def _send(run: RunFolder, name: str, line: socket.socket) -> None:
    try:
        client = CLIENTS[name](run)
        client.send(lines_of(run))
        outcome = None
        while not outcome:
            outcome = _outcome(line, 5)
            client.send(lines_of(run))
        client.finish(outcome)
    except Exception as error:
        # A client's message may quote a URL with its password.
        said = secrets.masked("".join(traceback.format_exception_only(error)))
        sys.exit(f"{time.strftime('%F %T')} {said.strip()}")


def _outcome(line: socket.socket, seconds: float) -> str | None:
    """How training ended, or None if it goes on for that long."""
    if not select.select([line], [], [], seconds)[0]:
        return None
    # The word stays in the socket for the next try.
    return line.recv(64, socket.MSG_PEEK).decode() or "stopped"


if __name__ == "__main__":
    # Slurm's warning reaches every process of a job, and training still has steps to save.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    _follow(RunFolder(Path(sys.argv[1])), sys.argv[2], _from_stdin())
