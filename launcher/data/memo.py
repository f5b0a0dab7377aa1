"""Answers kept from one `retrain` to the next, which then need not import `datasets`."""

import json
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import xxhash

from launcher import atomic
from launcher.version import __version__

T = TypeVar("T")


class Memo:
    """Without a file, nothing is kept. With one, only what was asked since it was opened."""

    def __init__(self, file: Path | None = None) -> None:
        self._file = file
        self._stored: dict[str, Any] = {}
        self._used: dict[str, Any] = {}
        if file:
            with suppress(OSError, ValueError, TypeError):
                checksum, stored = json.loads(file.read_bytes())
                self._stored = stored if checksum == _digest(stored) else {}

    def get(self, question: object, answer: Callable[[], T]) -> T:
        """Both must be JSON, and `question` hold all that the answer depends on."""
        key = _digest([__version__, self._file and version("datasets"), question])
        if key not in self._used:
            self._used[key] = self._stored[key] if key in self._stored else answer()
        return self._used[key]

    def save(self) -> None:
        if self._file and _digest(self._used) != _digest(self._stored):
            with suppress(OSError):
                atomic.write_text(self._file, json.dumps([_digest(self._used), self._used]))


def _digest(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())
