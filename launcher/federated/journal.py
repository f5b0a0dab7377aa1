"""metrics.jsonl of a federation. Rank 0 copies the clients' steps into it in one fixed order."""

import json
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any

from launcher import atomic
from launcher.distributed.main_rank import room_needed
from launcher.federated.clients import LocalRound
from launcher.federated.store import Store
from launcher.runs.folder import RunFolder
from launcher.runs.metrics import read
from launcher.runs.rounds import RoundRecord
from launcher.training.metrics import parsed


class Journal:
    """Each attempt writes the file anew, so it never disagrees with what is stored."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._local_rounds: deque[LocalRound] = deque()
        self._parent = ""
        self._copied = 0
        self._earlier: list[dict[str, Any]] | None = []

    def begin_round(self, local_rounds: list[LocalRound], parent: str) -> None:
        self._local_rounds, self._parent, self._copied = deque(local_rounds), parent, 0
        self.catch_up()

    def start(self) -> None:
        """The finished rounds have been replayed, and replace the file all at once."""
        path, replayed = self._store.run.metrics, self._earlier or []
        lost = set(range(1, replayed[-1]["step"] + 1)) if replayed else set()
        lost -= {line["step"] for line in replayed if "loss" in line}
        # Where a client's own file has lost a step, this one may still have it.
        kept = [line for line in read(path) if "loss" in line and line["step"] in lost]
        joined = sorted([*kept, *replayed], key=lambda line: line["step"])
        atomic.write_text(path, "".join(json.dumps(line) + "\n" for line in joined))
        self._earlier = None

    def catch_up(self) -> None:
        """Copy as far as the first client that is still training."""
        while self._local_rounds:
            local_round = self._local_rounds[0]
            folder = self._store.client_folder(local_round)
            # NFS remembers that a name was missing, but a listing makes it look again.
            finished = self._earlier is not None or folder in folder.parent.glob("*")
            source = (
                RunFolder(folder) if finished else self._store.scratch(local_round, self._parent)
            )
            where = {"round": local_round.round, "client": local_round.client.name}
            for line in _steps(source.metrics, self._copied):
                self._copied = step = line["step"]
                self._write(
                    line | {"step": local_round.steps_before + step, **where, "local_step": step}
                )
            if not finished:
                return
            self._local_rounds.popleft()
            self._copied = 0

    def end_round(self, record: RoundRecord) -> None:
        self.catch_up()
        self._local_rounds.clear()
        line: dict[str, Any] = {"step": record.step, "round": record.round, **record.evaluation}
        line |= record.model_dump(include={"aggregation_error", "bytes_sent"}, exclude_none=True)
        line |= {"by_client": record.by_client} if record.by_client else {}
        self._write(line | {"clients": list(record.weights), "left_out": list(record.left_out)})

    def _write(self, line: dict[str, Any]) -> None:
        if self._earlier is not None:
            self._earlier.append(line)
            return
        with room_needed(), self._store.run.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")


def _steps(path: Path, after: int) -> list[dict[str, Any]]:
    new = []
    with suppress(OSError):  # Another rank has yet to write it, or has just moved it.
        for line in filter(None, map(parsed, reversed(path.read_bytes().split(b"\n")[:-1]))):
            if line["step"] <= after:
                break
            new.append(line)
    return [line for line in reversed(new) if "loss" in line]
