"""What the miner has computed so far, from which it resumes."""

import io
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from launcher import atomic
from launcher.privacy import Readers
from launcher.runs.folder import RunFolder

CHUNK = 4096
"""Texts or rows that are computed, and kept, together."""
Item = TypeVar("Item")


@dataclass(frozen=True)
class MiningProgress:
    folder: Path
    readers: Readers

    @classmethod
    def of(cls, run: RunFolder, fingerprint: str, data: Sequence[Path]) -> "MiningProgress":
        folder = run.checkpoints / f"mining-{fingerprint}"
        for other in set(run.checkpoints.glob("mining-" + "[0-9a-f]" * 32)) - {folder}:
            shutil.rmtree(other, ignore_errors=True)
        return cls(folder, Readers.of(data, folder))

    def read(self, name: str) -> list[Tensor] | None:
        with suppress(Exception):  # A damaged file fails in many ways, and is computed again.
            return list(torch.load(self.folder / f"{name}.pt", weights_only=True))
        return None

    def write(self, name: str, *tensors: Tensor) -> None:
        torch.save([one.cpu() for one in tensors], content := io.BytesIO())
        atomic.write_bytes(self.folder / f"{name}.pt", content.getvalue(), self.readers)

    def chunks(
        self, name: str, items: Sequence[Item], compute: Callable[[Sequence[Item]], Tensor]
    ) -> Iterator[Tensor]:
        for start in range(0, len(items), CHUNK):
            if not (kept := self.read(f"{name}-{start}")):
                self.write(f"{name}-{start}", *(kept := [compute(items[start : start + CHUNK])]))
                print(f"{name}: {min(start + CHUNK, len(items)):,} of {len(items):,}", flush=True)
            yield kept[0].cpu()

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        with suppress(OSError):
            self.folder.parent.rmdir()
