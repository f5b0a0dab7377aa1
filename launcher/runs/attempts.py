"""The files through which an attempt's ranks and their supervisor talk."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel

from launcher import atomic
from launcher.runs.folder import RunFolder
from launcher.runs.records import Attempt, Fault, Heartbeat

Note = TypeVar("Note", bound=BaseModel)


class Address(BaseModel):
    """Where rank 0 listens."""

    node: str
    hosts: list[str]
    """Its IP addresses, the preferred one first."""
    port: int
    setting: str | None = None
    """What chose those, if the user did."""


@dataclass(frozen=True)
class Mailbox:
    path: Path

    @classmethod
    def of(cls, run: RunFolder, attempt: int) -> "Mailbox":
        return cls(run.state / "attempts" / str(attempt))

    def open(self, attempt: Attempt) -> None:
        """Only this makes the folder, or a heartbeat would bring back a run that was moved away."""
        self.path.mkdir(parents=True, exist_ok=True)
        self.post("attempt", 0, attempt)

    def post(self, name: str, rank: int, note: BaseModel) -> None:
        # Not synced to disk: these notes are frequent, and worthless after a power cut.
        partial = atomic.partial_path(self.path / name)
        partial.write_text(note.model_dump_json(), encoding="utf-8")
        partial.replace(self.path / f"{name}-{rank}.json")

    def attempt(self) -> Attempt:
        return self._notes("attempt", Attempt)[0]

    def address(self) -> Address | None:
        return self._notes("address", Address).get(0)

    def heartbeats(self) -> dict[int, Heartbeat]:
        return self._notes("heartbeat", Heartbeat)

    def faults(self) -> list[Fault]:
        """The ranks' own accounts, the likeliest cause first."""
        echoes = {"stop": 1, "communication": 2}
        faults = self._notes("fault", Fault).values()
        return sorted(faults, key=lambda fault: (echoes.get(fault.kind, 0), fault.time))

    def _notes(self, name: str, kind: type[Note]) -> dict[int, Note]:
        notes = {}
        # Listing the folder makes NFS look again, where it would remember a name as missing.
        for entry in os.listdir(self.path) if self.path.is_dir() else []:  # noqa: PTH208
            if entry.startswith(f"{name}-"):
                with contextlib.suppress(OSError, ValueError):
                    rank = int(entry.removeprefix(f"{name}-").removesuffix(".json"))
                    notes[rank] = kind.model_validate_json((self.path / entry).read_bytes())
        return notes
