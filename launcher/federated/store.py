"""The adapters of rounds and clients on disk, and which of them belong to this run."""

import re
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel
from safetensors.torch import load_file
from torch import Tensor

from launcher import atomic, manifest
from launcher.errors import RunError
from launcher.federated.clients import LocalRound
from launcher.runs.folder import RunFolder
from launcher.runs.rounds import (
    CLIENT_RECORD,
    ROUND_RECORD,
    ClientRecord,
    RoundRecord,
    lineage,
    read,
)
from launcher.training import checkpoint_files
from launcher.training.adapter import OPTIMIZER, WEIGHTS, AdapterFormat
from launcher.training.leftovers import clear_partials, set_aside


class FederationOrigin(BaseModel):
    """Tells a run from another of the same seed, whose first adapter is the same."""

    lineage: str
    clients: list[str] = []
    """Their names when the run began, in the order of their files."""


def digest(folder: Path) -> str | None:
    return checkpoint_files.sha256(folder / WEIGHTS) if (folder / WEIGHTS).is_file() else None


def damaged(folder: Path) -> RunError:
    return RunError(f"{folder} was damaged while the job ran. Submit again, which makes it anew.")


def _as_listed(folder: Path) -> bool:
    """Beyond its weights, which have a checksum of their own."""
    listed = manifest.read(folder)
    return listed is None or manifest.holds(folder, listed)


@dataclass(frozen=True)
class Store:
    run: RunFolder

    def origin(self) -> str:
        if (origin := self.run.read("federation", FederationOrigin)) is None:
            self.run.write("federation", origin := FederationOrigin(lineage=uuid.uuid4().hex))
        return origin.lineage

    def client_names(self, of_files: list[str]) -> list[str]:
        """Files may be renamed before a resume, even to each other's names. Clients are not."""
        origin = self.run.read("federation", FederationOrigin)
        if origin and origin.clients and self.run.saved_step():
            return origin.clients
        self.run.write("federation", FederationOrigin(lineage=self.origin(), clients=of_files))
        return of_files

    def client_folder(self, local_round: LocalRound) -> Path:
        return self.run.rounds.clients(local_round.round) / local_round.client.name

    def client(self, local_round: LocalRound) -> ClientRecord | None:
        return read(self.client_folder(local_round) / CLIENT_RECORD, ClientRecord)

    def scratch(self, local_round: LocalRound, parent: str) -> RunFolder:
        """While a client trains, it is a small run with checkpoints and metrics of its own."""
        return RunFolder(self._scratch(local_round.round, parent) / local_round.client.name)

    def clear_scratch(self, scratch: RunFolder) -> None:
        if not scratch.path.is_symlink():
            checkpoint_files.delete_all(scratch)
            manifest.remove(scratch.path, [scratch.metrics.name])

    def checked_digest(self, record: RoundRecord) -> str:
        """That of a round's weights, if they are still as they were written."""
        adapter = self.run.rounds.adapter(record.round)
        found = digest(adapter)
        if found is None or lineage(record.parent, found) != record.lineage:
            raise damaged(adapter)
        return found

    def weights(self, record: RoundRecord, contents: AdapterFormat) -> dict[str, Tensor]:
        self.checked_digest(record)
        return contents.read(self.run.rounds.adapter(record.round))

    def first_round(self) -> RoundRecord:
        if not (record := self.run.rounds.record(0)):
            raise damaged(self.run.rounds.folder(0))
        return record

    def own_weights(
        self, record: RoundRecord, client: str, contents: AdapterFormat
    ) -> dict[str, Tensor]:
        """What a client that trains alone has after that round."""
        if not (own := record.own.get(client)):
            return self.weights(record if not record.round else self.first_round(), contents)
        if digest(folder := self.run.rounds.clients(own.round) / client) != own.sha256:
            raise damaged(folder)
        return contents.read(folder)

    def moments(self, record: RoundRecord) -> dict[str, Tensor]:
        """The server optimizer's state after that round."""
        if not _as_listed(folder := self.run.rounds.adapter(record.round)):
            raise damaged(folder)
        return load_file(folder / OPTIMIZER) if (folder / OPTIMIZER).is_file() else {}

    def intact_rounds(self) -> list[RoundRecord]:
        """Each descends from the one before, and its adapter is as it was written."""
        records: list[RoundRecord] = []
        parent = self.origin()
        if not self.run.saved_step():  # Until then, the config may have been changed.
            return records
        for record in self.run.rounds.finished():
            adapter = self.run.rounds.adapter(record.round)
            expected = parent, lineage(parent, digest(adapter))
            if (record.parent, record.lineage) != expected or not _as_listed(adapter):
                self._set_aside(adapter, "it is damaged, or from another run")
                break
            new = {name: own for name, own in record.own.items() if own.round == record.round}
            folder = self.run.rounds.clients(record.round)
            if any(digest(folder / name) != own.sha256 for name, own in new.items()):
                break
            records.append(record)
            parent = record.lineage
        return records

    def open_round(
        self, number: int, parent: str, local_rounds: list[LocalRound]
    ) -> list[ClientRecord]:
        """Clear away what a round must not use, and return the clients that have finished it."""
        rounds, scratch = self.run.rounds, self._scratch(number, parent)
        (rounds.folder(number) / ROUND_RECORD).unlink(missing_ok=True)
        names = {local_round.client.name for local_round in local_rounds}
        self.make_room(rounds.adapter(number))
        clear_partials(rounds.clients(number))
        for other in set(self.run.checkpoints.glob("round-*")) - {scratch}:
            self._clear_round(other)
        finished = []
        for path in sorted(rounds.clients(number).glob("*")):
            record = read(path / CLIENT_RECORD, ClientRecord)
            drawn = path.name in names
            if not (drawn or record):
                continue  # It is no client's, and in no client's way.
            if not (drawn and record and (record.client, record.parent) == (path.name, parent)):
                self._set_aside(path, "it was not trained in this round of this run")
            elif record.sha256 != digest(path) or not _as_listed(path):
                self._set_aside(path, "it does not match its checksum")
            else:
                finished.append(record)
                self.clear_scratch(RunFolder(scratch / path.name))
        return finished

    def close_round(self, record: RoundRecord) -> None:
        text = record.model_dump_json(indent=2) + "\n"
        atomic.write_text(self.run.rounds.folder(record.round) / ROUND_RECORD, text)
        self._clear_round(self._scratch(record.round, record.parent))

    def make_room(self, path: Path) -> None:
        """For what is written anew. It is deleted if its manifest covers it, else set aside."""
        clear_partials(path.parent)
        listed = None if path.is_symlink() else manifest.read(path)
        if listed and not manifest.changed(path, listed):
            manifest.remove(path, listed.files)
        self._set_aside(path, "it is in the way, and holds what this run does not know")

    def _clear_round(self, scratch: Path) -> None:
        if re.fullmatch(r"round-\d+-[0-9a-f]{8}", scratch.name) and not scratch.is_symlink():
            for client in scratch.glob("*/"):
                self.clear_scratch(RunFolder(client))
            with suppress(OSError):
                scratch.rmdir()

    def _scratch(self, number: int, parent: str) -> Path:
        return self.run.checkpoints / f"round-{number}-{parent[:8]}"

    def _set_aside(self, path: Path, reason: str) -> None:
        name = "-".join(path.relative_to(self.run.path).parts).removeprefix("rounds-")
        set_aside(path, self.run.rounds.path / "unused" / name, reason)
