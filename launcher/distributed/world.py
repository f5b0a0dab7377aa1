"""The ranks of an attempt, as one of them sees them."""

from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from launcher.runs.plan import Topology

Value = TypeVar("Value")


@dataclass(frozen=True)
class World:
    """torch.distributed is initialised whenever there is a World, even for a single rank."""

    rank: int
    topology: Topology
    device: torch.device

    @property
    def size(self) -> int:
        return self.topology.ranks

    @property
    def main(self) -> bool:
        return self.rank == 0

    def alone(self) -> "World":
        """This rank working by itself. Nothing that is given this world waits for the others."""
        return World(0, Topology(nodes=1, ranks_per_node=1, gpus=self.topology.gpus), self.device)

    def all_gather(self, own: Value) -> list[Value]:
        """Every rank's, in their order."""
        everyone = [own] * self.size
        if self.size > 1:
            dist.all_gather_object(everyone, own)
        return everyone

    def all_reduce(self, tensor: torch.Tensor, op: Any = dist.ReduceOp.SUM) -> None:
        if self.size > 1:
            dist.all_reduce(tensor, op)
