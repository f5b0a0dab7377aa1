"""Where the rounds of a federated run lie, and what is recorded of them."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar

from pydantic import BaseModel, Field, ValidationError

ROUND_RECORD = "round.json"
CLIENT_RECORD = "client.json"
Figures = dict[str, float]
"""By their names in metrics.jsonl."""


class ClientRecord(BaseModel):
    format: Literal[1] = 1
    round: int
    client: str
    parent: str
    """The `lineage` of the round whose adapter the client started from."""
    examples: int
    """That it trained on: its weight."""
    steps: int
    result_step: int | None = None
    eval_loss: float | None = None
    """On its own held-out rows."""
    sha256: str | None = None
    left_out: str | None = None
    """Why it has no adapter."""
    trained: bool = True
    """False if no gradient moved the adapter, so that at most weight decay changed it."""


class OwnAdapter(BaseModel):
    """The newest of a client that trains alone."""

    round: int
    sha256: str
    evaluation: Figures = Field(default_factory=dict)
    """On the global held-out rows."""


class RoundRecord(BaseModel):
    format: Literal[1] = 1
    round: int
    parent: str
    lineage: str
    """A hash of the parent and this adapter. The first parent is drawn at random for each run."""
    step: int
    """The clients' steps in this and all earlier rounds."""
    weights: dict[str, float] = Field(default_factory=dict)
    left_out: dict[str, str] = Field(default_factory=dict)
    aggregation_error: float | None = None
    evaluation: Figures = Field(default_factory=dict)
    by_client: dict[str, Figures] = Field(default_factory=dict)
    """On each client's own held-out rows."""
    bytes_sent: int | None = None
    """To the round's clients and back, were they apart."""
    own: dict[str, OwnAdapter] = Field(default_factory=dict)
    trained: bool = True
    """False if no gradient moved the adapter, so that at most weight decay changed it."""


Record = TypeVar("Record", ClientRecord, RoundRecord)


def lineage(parent: str, digest: str | None) -> str:
    return hashlib.sha256(f"{parent} {digest}".encode()).hexdigest()


def read(path: Path, kind: type[Record]) -> Record | None:
    try:
        return kind.model_validate_json(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValidationError):
        return None


@dataclass(frozen=True)
class Rounds:
    """Rounds count from 1. Round 0 has no clients, and holds the first adapter."""

    path: Path

    def folder(self, number: int) -> Path:
        return self.path / str(number)

    def adapter(self, number: int) -> Path:
        return self.folder(number) / "adapter"

    def clients(self, number: int) -> Path:
        return self.folder(number) / "clients"

    def record(self, number: int) -> RoundRecord | None:
        return read(self.folder(number) / ROUND_RECORD, RoundRecord)

    def finished(self) -> list[RoundRecord]:
        records: list[RoundRecord] = []
        while (record := self.record(len(records))) and (
            not records or record.parent == records[-1].lineage
        ):
            records.append(record)
        return records

    def steps_saved(self) -> int:
        """Those of the finished rounds, and of the finished clients of the next."""
        if not (finished := self.finished()):
            return 0
        last = finished[-1]
        paths = self.clients(last.round + 1).glob(f"[!.]*/{CLIENT_RECORD}")
        records = (read(path, ClientRecord) for path in paths)
        return last.step + sum(one.steps for one in records if one and one.parent == last.lineage)
