"""The held-out queries that gained and lost most in training."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from launcher.privacy import Readers
from launcher.runs.folder import RunFolder

RECORD = "queries"
TEXTS = "queries.jsonl"
"""In an entry of the token cache: the start of each row's query."""
_LISTED = 10


class QueryChange(BaseModel):
    query: str
    before: float
    after: float

    @property
    def has_gained(self) -> bool:
        return self.after > self.before


class QueryChanges(BaseModel):
    format: Literal[1] = 1
    metric: str
    before: list[float | None]
    """Of each held-out example that stands for its query."""
    by_step: dict[int, list[QueryChange]] = {}
    """From the largest gain to the largest loss."""


@dataclass(frozen=True)
class QueryRecorder:
    run: RunFolder
    metric: str
    cache: Path
    numbers: Sequence[int]
    """Which of the cache's rows the held-out examples are."""

    def __call__(self, step: int, values: Sequence[float | None]) -> None:
        record = read(self.run) if step else QueryChanges(metric=self.metric, before=list(values))
        if not record or not (self.cache / TEXTS).is_file():
            return
        pairs = zip(self.numbers, record.before, values, strict=False)
        known = {n: (old, new) for n, old, new in pairs if old is not None and new is not None}
        moved = [number for number, (old, new) in known.items() if abs(new - old) > 1e-9]
        moved.sort(key=lambda number: known[number][0] - known[number][1])
        gained = [n for n in moved[:_LISTED] if known[n][1] > known[n][0]]
        listed = gained + [n for n in moved[-_LISTED:] if known[n][1] < known[n][0]]
        with (self.cache / TEXTS).open("rb") as lines:
            texts = {n: json.loads(line) for n, line in enumerate(lines) if n in listed}
        record.by_step[step] = [
            QueryChange(query=texts[n], before=known[n][0], after=known[n][1]) for n in listed
        ]
        self.run.write(RECORD, record, Readers.of([self.cache / TEXTS], self.run.state / RECORD))


def read(run: RunFolder) -> QueryChanges | None:
    with suppress(PermissionError):
        return run.read(RECORD, QueryChanges)
    return None
