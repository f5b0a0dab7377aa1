"""The ranks of an attempt, as one of them sees them."""

from dataclasses import dataclass

import torch

from launcher.runs.plan import Layout


@dataclass(frozen=True)
class World:
    """torch.distributed is initialised whenever there is a World, even for a single rank."""

    rank: int
    layout: Layout
    device: torch.device

    @property
    def size(self) -> int:
        return self.layout.ranks

    @property
    def main(self) -> bool:
        return self.rank == 0
