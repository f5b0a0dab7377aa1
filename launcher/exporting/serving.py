"""A server of our own on loopback, for as long as a check takes."""

import json
import os
import signal
import socket
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.cluster.ranks import start
from launcher.errors import RunError
from launcher.runs.logs import last_lines

HOST = "127.0.0.1"
_PATIENCE = 1800
"""Seconds for a start or a request. A large model on few cores takes minutes."""


class ServerFailure(RunError):
    pass


@dataclass(frozen=True)
class Endpoint:
    name: str
    port: int
    key: str = ""
    """Other users of the node can reach its loopback too."""

    @classmethod
    def free(cls, name: str, key: str = "") -> "Endpoint":
        with socket.socket() as probe:
            probe.bind((HOST, 0))
            return cls(name, probe.getsockname()[1], key)

    def ask(self, path: str, body: Mapping[str, Any] | None = None) -> Any:
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {self.key}"} if self.key else {}
        content = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"http://{HOST}:{self.port}{path}", content, headers)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with direct.open(request, timeout=_PATIENCE) as response:
                return json.loads(response.read().decode(errors="replace") or "{}")
        except urllib.error.HTTPError as error:
            said = error.read().decode(errors="replace")[:300]
            raise ServerFailure(f"{self.name} answered {path} with {error.code}: {said}") from None
        except (OSError, ValueError) as error:
            raise ServerFailure(f"{self.name} did not answer {path}: {error}") from None


@contextmanager
def running(
    endpoint: Endpoint,
    command: Sequence[str | Path],
    variables: Mapping[str, str],
    health: str,
    log: Path,
) -> Iterator[None]:
    """From the moment at which it answers `health`."""
    process = start(list(map(str, command)), log, variables, signal.SIGKILL)
    try:
        deadline = time.monotonic() + _PATIENCE
        while not _answers(endpoint, health):
            if process.poll() is not None or time.monotonic() > deadline:
                said = [line.strip() for line in last_lines(log) if line.strip()]
                cause = [line for line in said if "error" in line.lower()][:2] or said[-2:]
                raise ServerFailure(f"{endpoint.name} does not start: {' '.join(cause)}")
            time.sleep(0.05)
        yield
    finally:
        with suppress(ProcessLookupError):  # Its workers are in its session's group.
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def without(prefix: str) -> dict[str, str]:
    """This environment, less the settings that the user has for their own server."""
    return {name: value for name, value in os.environ.items() if not name.startswith(prefix)}


def _answers(endpoint: Endpoint, path: str) -> bool:
    with suppress(ServerFailure):
        endpoint.ask(path)
        return True
    return False
