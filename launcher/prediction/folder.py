"""The hidden folder beside the output, in which a prediction is made and from which it resumes.

state/             the model's config and plan, the task, and the job if there is one
rows.jsonl         for each row, its layout and its text
*.bin, parts.npy   the tokens of all sequences
results-*.jsonl    what one rank of one attempt has computed, a line for each sequence
logs/              of the ranks and the job

Once the output is written, only the first and the last stay.
"""

import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel

from launcher import atomic, manifest
from launcher.data.cache import ID, PART, Part
from launcher.errors import RunError
from launcher.inference.predictor import Decoding, Layout, SequenceResult
from launcher.inference.trained import Trained
from launcher.privacy import Readers
from launcher.runs.folder import RunFolder

_TASK = "prediction"


class PredictionTask(BaseModel):
    format: Literal[1] = 1
    fingerprint: str
    """Of all that decides the output."""
    output: Path
    column: str
    decoding: Decoding
    stops: list[int]
    rows: int
    sequences: int
    columns: list[str]
    """Those that the model sees."""
    replace: bool
    digest: str | None = None
    """Of the output, from just before it appears."""
    cut_off: int = 0
    """How many of its answers reached their limit."""

    @property
    def is_written(self) -> bool:
        there = self.digest and self.output.is_file()
        return bool(there) and manifest.digest(self.output) == self.digest


@dataclass(frozen=True)
class PredictionFolder:
    path: Path

    @classmethod
    def beside(cls, output: Path) -> "PredictionFolder":
        return cls(output.with_name(f".{output.name}.predict"))

    @property
    def records(self) -> RunFolder:
        return RunFolder(self.path)

    @property
    def lock(self) -> Path:
        return self.path.with_name(f"{self.path.name}.lock")

    @property
    def rows(self) -> Path:
        return self.path / "rows.jsonl"

    @property
    def job_log(self) -> Path:
        return self.records.logs / "predict.log"

    def rank_log(self, rank: int | str) -> Path:
        return self.records.logs / f"rank-{rank}.log"

    def task(self) -> PredictionTask | None:
        return self.records.read(_TASK, PredictionTask)

    def store(self, task: PredictionTask) -> None:
        self.records.write(_TASK, task)

    def trained(self, task: PredictionTask) -> Trained:
        return Trained(self.records.config(), self.records.plan(), task.stops)

    @contextmanager
    def writing_parts(self) -> Iterator[Callable[[Part], None]]:
        table = []
        with (self.path / "ids.bin").open("wb") as ids, (self.path / "mask.bin").open("wb") as mask:

            def add(part: Part) -> None:
                ids.write(part.ids.astype(ID).tobytes())
                mask.write(part.mask.tobytes())
                table.append((len(part.ids), *part[2:]))

            yield add
        np.save(self.path / "parts.npy", np.array(table, PART))

    def parts(self) -> list[Part]:
        ids = np.asarray(np.memmap(self.path / "ids.bin", ID, mode="r"))
        mask = np.asarray(np.memmap(self.path / "mask.bin", np.bool_, mode="r"))
        table = np.load(self.path / "parts.npy")
        ends = table["length"].cumsum(dtype=np.int64)
        spans = map(slice, ends - table["length"], ends)
        return [Part(ids[s], mask[s], role) for s, role in zip(spans, table["role"], strict=True)]

    @contextmanager
    def writing_results(self) -> Iterator[Callable[[list[int], list[SequenceResult]], None]]:
        with (self.path / f"results-{uuid.uuid4().hex}.jsonl").open("w") as file:

            def add(numbers: list[int], results: list[SequenceResult]) -> None:
                lines = (
                    [n, one.cut_off, one.value] for n, one in zip(numbers, results, strict=True)
                )
                file.write("".join(json.dumps(line, allow_nan=False) + "\n" for line in lines))
                file.flush()
                os.fsync(file.fileno())

            yield add

    def free(self) -> None:
        """Without its rows, which go first, it is not resumed."""
        large = ("*.bin", "parts.npy", "results-*.jsonl")
        for path in [self.rows, *(path for name in large for path in self.path.glob(name))]:
            path.unlink(missing_ok=True)

    def remove(self) -> None:
        if self.task():
            self.path.rename(atomic.partial_path(self.path))
        for leftover in atomic.leftovers(self.path):
            shutil.rmtree(leftover, ignore_errors=True)


@dataclass
class Results:
    """Where each sequence's result lies. Ranks may be adding to them."""

    folder: PredictionFolder
    places: dict[int, tuple[Path, int]] = field(default_factory=dict)
    _read: dict[Path, int] = field(default_factory=dict)

    def refreshed(self) -> "Results":
        for path in sorted(self.folder.path.glob("results-*.jsonl")):
            with suppress(FileNotFoundError), path.open("rb") as file:
                at = file.seek(self._read.get(path, 0))
                # A kill leaves half a line, and a lost node zeros.
                while (line := file.readline()).endswith(b"]\n") and b"\0" not in line:
                    self.places[int(line[1 : line.index(b",")])] = path, at
                    at += len(line)
                self._read[path] = at
        return self

    def write_output(self, task: PredictionTask) -> None:
        partial, cut_off, first = self.folder.path / "output.jsonl", 0, 0
        # The folder is as private as the rows, and no longer guards a file that has left it.
        Readers.of([self.folder.rows], task.output).create(partial)
        with ExitStack() as stack, partial.open("w", encoding="utf-8") as output:
            files = {path: stack.enter_context(path.open("rb")) for path in self._read}
            for line in stack.enter_context(self.folder.rows.open(encoding="utf-8", newline="\n")):
                head, _, row = line.removesuffix("}\n").partition("\t")
                count, layout = json.loads(head)
                values = []
                for path, at in (self.places[first + n] for n in range(count)):
                    files[path].seek(at)
                    _, is_cut, value = json.loads(files[path].readline())
                    values.append(value)
                    cut_off += is_cut
                first += count
                added = json.dumps({task.column: _filled(layout, values)}, ensure_ascii=False)
                output.write(f"{row}, {added[1:]}\n")
        atomic.sync(partial)
        if os.path.lexists(task.output) and not (task.replace or task.is_written):
            raise RunError(f"{task.output} has appeared meanwhile. Move it, and try again.")
        task.digest, task.cut_off = manifest.digest(partial), cut_off
        self.folder.store(task)
        partial.replace(task.output)
        atomic.sync(task.output.parent)
        self.folder.free()


def _filled(layout: Layout | None, values: list[Any]) -> Any:
    if isinstance(layout, dict):
        return {name: _filled(one, values) for name, one in layout.items()}
    if isinstance(layout, list):
        return [values[number] for number in layout]
    return None if layout is None else values[layout]
