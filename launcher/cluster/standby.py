"""Local ranks that start ahead, and import their libraries while the run is being checked.

They are new processes with a rank's own environment. A fork of the checks' process would lack
malloc's settings, which glibc reads only at the start, and could not use threads or CUDA.
"""

import json
import os
import select
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Self, cast

from launcher.cluster.ranks import LocalRanks, LogPath, start_local
from launcher.runs.plan import Topology

OPTION = "--standby"
_READY = b"launcher-standby: ready\n"


class Standby:
    """The supervisor's side. Ranks that were not used end with the `with` block."""

    def __init__(self, module: str, topology: Topology | None) -> None:
        """Without a `topology` nothing starts ahead."""
        self._python, self._topology = ["-u", "-m", module], topology
        self._waiting: list[subprocess.Popen[bytes]] = []
        self._said: list[bytes] = []

    def __enter__(self) -> Self:
        if self._topology:
            arguments = [*self._python, OPTION, self._topology.model_dump_json()]
            with suppress(OSError):  # The attempt will meet it again, and report it.
                for rank in range(self._topology.ranks):
                    self._waiting.append(start_local(arguments, self._topology, rank, None))
        return self

    def __exit__(self, *_: object) -> None:
        self._dismiss()

    def await_imports(self, seconds: float) -> None:
        """Before the attempt begins, because until then they give no heartbeat."""
        deadline = time.monotonic() + seconds
        for process in self._waiting:
            said, pipe, poll = b"", cast(IO[bytes], process.stdout).fileno(), select.poll()
            poll.register(pipe, select.POLLIN)
            while _READY not in said:
                left = deadline - time.monotonic()
                if not (left > 0 and poll.poll(1000 * left) and (more := os.read(pipe, 2**16))):
                    return
                said += more
            self._said.append(said.replace(_READY, b""))

    def start(self, arguments: Sequence[str], topology: Topology, log: LogPath) -> LocalRanks:
        """Like `LocalRanks`. If one died or hangs, all start anew, where its fault is reported."""
        fit = topology == self._topology and list(arguments[:3]) == self._python
        alive = [process for process in self._waiting if process.poll() is None]
        if not (fit and len(alive) == len(self._said) == topology.ranks):
            self._dismiss()
            return LocalRanks(arguments, topology, log)
        for rank, process in enumerate(self._waiting):
            log(rank).parent.mkdir(parents=True, exist_ok=True)
            with log(rank).open("ab") as output:
                output.write(self._said[rank])
            cast(IO[bytes], process.stdout).close()
            with suppress(BrokenPipeError), cast(IO[bytes], process.stdin) as order:
                order.write(json.dumps([str(log(rank)), *arguments[3:]]).encode() + b"\n")
        taken, self._waiting = self._waiting, []
        return LocalRanks(arguments, topology, log, taken)

    def _dismiss(self) -> None:
        while self._waiting:
            with self._waiting.pop() as process:
                process.kill()


def await_arguments() -> list[str]:
    """The rank's side, once it has imported. From here on its output goes to its log."""
    os.write(1, _READY)
    if not (order := sys.stdin.buffer.readline()):
        sys.exit(1)
    log, *arguments = cast(list[str], json.loads(order))
    with Path(log).open("ab") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    return arguments
