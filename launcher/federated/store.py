"""The adapters of rounds and clients on disk, and which of them belong to this run."""

import hashlib
import shutil
import uuid
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from launcher import atomic
from launcher.federated.clients import Turn
from launcher.runs.folder import RunFolder
from launcher.runs.rounds import CLIENT_RECORD, ROUND_RECORD, ClientRecord, RoundRecord, read
from launcher.training.adapter import WEIGHTS


class Origin(BaseModel):
    """Tells a run from another of the same seed, whose first adapter is the same."""

    lineage: str


def digest(folder: Path) -> str | None:
    try:
        with (folder / WEIGHTS).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except FileNotFoundError:
        return None


def lineage(parent: str, adapter: Path) -> str:
    return hashlib.sha256(f"{parent} {digest(adapter)}".encode()).hexdigest()


@dataclass(frozen=True)
class Store:
    run: RunFolder

    def origin(self) -> str:
        if (origin := self.run.read("federation", Origin)) is None:
            self.run.write("federation", origin := Origin(lineage=uuid.uuid4().hex))
        return origin.lineage

    def client_folder(self, turn: Turn) -> Path:
        return self.run.rounds.clients(turn.round) / turn.client.name

    def client(self, turn: Turn) -> ClientRecord | None:
        return read(self.client_folder(turn) / CLIENT_RECORD, ClientRecord)

    def scratch(self, turn: Turn, parent: str) -> RunFolder:
        """While a client trains, it is a small run with checkpoints and metrics of its own."""
        return RunFolder(self._scratch(turn.round, parent) / turn.client.name)

    def intact_rounds(self) -> list[RoundRecord]:
        """Each descends from the one before, and its adapter is as it was written."""
        records: list[RoundRecord] = []
        parent = self.origin()
        if not self.run.saved_step():  # Until then, the config may have been changed.
            return records
        for record in self.run.rounds.finished():
            adapter = self.run.rounds.adapter(record.round)
            if (record.parent, record.lineage) != (parent, lineage(parent, adapter)):
                self._set_aside(adapter, "it is damaged, or from another run")
                break
            records.append(record)
            parent = record.lineage
        return records

    def open_round(self, number: int, parent: str, turns: list[Turn]) -> list[str]:
        """Clear away what a round must not use, and name the clients that have finished it."""
        rounds, scratch = self.run.rounds, self._scratch(number, parent)
        (rounds.folder(number) / ROUND_RECORD).unlink(missing_ok=True)
        by_name = {turn.client.name: turn for turn in turns}
        for leftover in [
            rounds.adapter(number),
            *rounds.folder(number).glob(atomic.PARTIAL),
            *rounds.clients(number).glob(atomic.PARTIAL),
            *(path for path in self.run.checkpoints.glob("round-*") if path != scratch),
        ]:
            shutil.rmtree(leftover, ignore_errors=True)
        finished = []
        for path in sorted(rounds.clients(number).glob("*")):
            record = self.client(by_name[path.name]) if path.name in by_name else None
            if not record or (record.client, record.parent) != (path.name, parent):
                self._set_aside(path, "it was not trained in this round of this run")
            elif record.sha256 != digest(path):
                self._set_aside(path, "it does not match its checksum")
            else:
                finished.append(path.name)
                shutil.rmtree(scratch / path.name, ignore_errors=True)
        return finished

    def close_round(self, record: RoundRecord) -> None:
        text = record.model_dump_json(indent=2) + "\n"
        atomic.write_text(self.run.rounds.folder(record.round) / ROUND_RECORD, text)
        shutil.rmtree(self._scratch(record.round, record.parent), ignore_errors=True)

    def _scratch(self, number: int, parent: str) -> Path:
        return self.run.checkpoints / f"round-{number}-{parent[:8]}"

    def _set_aside(self, path: Path, reason: str) -> None:
        if path.exists():
            name = "-".join(path.relative_to(self.run.rounds.path).parts)
            place = self.run.rounds.path / "unused" / f"{name}-{uuid.uuid4().hex[:8]}"
            place.parent.mkdir(exist_ok=True)
            path.rename(place)
            print(f"warning: {path} is not used, because {reason}. It is now {place}.", flush=True)
