"""Verifies that saved tensors are the live ones, by a route that shares nothing with the gather.

Each rank hashes the values that it holds, where they lie, and says which range of the whole tensor
they are. The same ranges of the file, read back, must have the same hashes and leave no gap.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
import xxhash
from safetensors import SafetensorError
from torch import Tensor
from torch.nn import functional

from launcher.distributed.world import World
from launcher.engines.engine import Engine, Part, Source
from launcher.errors import InputError, RunError

_CHUNK = 2**18
"""Values that are hashed at a time. They stay in the cache, and no shard is copied as a whole."""
_FLOAT32 = torch.finfo(torch.float32)

Key = tuple[str, Part]


class Mismatch(RunError):
    """What was saved or restored is not what it should be."""

    def __init__(self, finding: str) -> None:
        super().__init__(finding)
        self.finding = finding

    def __str__(self) -> str:
        return (
            f"The saved weights are not the trained ones: {self.finding}. They are not used. "
            "Submit again to resume from the last good checkpoint. If this comes back, check the "
            "disk and the nodes, leave engine.config out, or choose another engine.type."
        )


@contextmanager
def reading_back() -> Iterator[None]:
    try:
        yield
    except (InputError, SafetensorError, KeyError, IndexError, FileNotFoundError) as error:
        raise Mismatch("a file that was just written is cut short, or lacks a tensor") from error


def checksum(tensor: Tensor) -> int:
    """Of the values in their order, as a signed 64-bit number."""
    hasher = xxhash.xxh3_64()
    for chunk in tensor.detach().reshape(-1).split(_CHUNK) if tensor.numel() else []:
        if chunk.dtype == torch.float32:
            # ZeRO gathers by adding zeros, which may change -0, a subnormal or a NaN's payload.
            chunk = chunk.nan_to_num(math.inf, math.inf, -math.inf)
            chunk = functional.hardshrink(chunk, _FLOAT32.tiny)
        hasher.update(chunk.cpu().contiguous().view(torch.uint8).numpy().data)
    return int.from_bytes(hasher.digest(), signed=True)


@contextmanager
def written(
    tensors: dict[str, Tensor], opened: Callable[[], Callable[[str], Tensor]]
) -> Iterator[None]:
    """For tensors that no engine holds. After the block, the file has what they were before it."""
    before = {key: (one.dtype, one.shape, checksum(one)) for key, one in tensors.items()}
    yield
    with reading_back():
        read = opened()
        for key, expected in before.items():
            found = read(key)
            if (found.dtype, found.shape, checksum(found)) != expected:
                raise Mismatch(f"{key} was read back with other values than were written")


@dataclass(frozen=True)
class Live:
    """What the ranks hold at one moment."""

    keys: Sequence[Key]
    table: Tensor
    """For each key and rank: where its shard starts and stops, and its checksum."""

    @classmethod
    def of(
        cls,
        engine: Engine,
        keys: Sequence[Key],
        step: int,
        world: World,
        heartbeat: Callable[[], None],
    ) -> "Live":
        """On every rank. All raise if their replicas of a shard have drifted apart."""
        table = torch.zeros(len(keys), world.size, 3, dtype=torch.int64)
        for row, key in zip(table, keys, strict=True):
            start, values = engine.shard(*key)
            row[world.rank] = torch.tensor([start, start + len(values), checksum(values)])
            heartbeat()
        world.all_reduce(table := table.to(world.device))
        live = cls(keys, table.cpu())
        for key, shards in live._shards():
            if len({(start, stop) for start, stop, _ in shards}) < len(shards):
                _compare_replicas(engine, key, step, world)
                heartbeat()
        return live

    def verify(self, read: Source, heartbeat: Callable[[], None]) -> None:
        """`read` gives the files' tensors. Of replicas, the lowest rank's must be saved."""
        for key, shards in self._shards():
            values, verified = read(*key).reshape(-1), 0
            for (start, stop, expected), rank in sorted(shards.items(), key=lambda one: one[1]):
                if start == verified < stop:
                    if checksum(values[start:stop]) != expected:
                        raise Mismatch(
                            f"values {start:,} to {stop - 1:,} of {_named(key)} differ between "
                            f"rank {rank} and the file"
                        )
                    verified = stop
            if verified != len(values):
                raise Mismatch(f"no rank holds value {verified:,} of {_named(key)}")
            heartbeat()

    def _shards(self) -> Iterator[tuple[Key, dict[tuple[int, int, int], int]]]:
        """Each distinct shard, with the first rank that holds it."""
        for key, row in zip(self.keys, self.table, strict=True):
            shards: dict[tuple[int, int, int], int] = {}
            for rank, (start, stop, checked) in enumerate(row.tolist()):
                shards.setdefault((start, stop, checked), rank)
            yield key, shards


def _compare_replicas(engine: Engine, key: Key, step: int, world: World) -> None:
    """Unlike processors round the same update differently, by a last bit or two in each step.

    So they do the initial values, where those are computed, as DoRA's are.
    """
    first = engine.read(*key).to(world.device, copy=True).reshape(-1)
    dist.broadcast(first, 0)
    start, own = engine.shard(*key)
    distances = torch.zeros(world.size, device=world.device)
    if len(own):
        theirs = first[start : start + len(own)]
        distances[world.rank] = (theirs - own.to(world.device)).abs_().max()
    world.all_reduce(distances)
    rounding = 2 * (step + 8) * _FLOAT32.eps * float(first.abs().max()) + _FLOAT32.tiny
    if not float(distances.max()) <= rounding:
        raise Mismatch(
            f"the replicas of {_named(key)} have drifted apart, by {distances.max():.1e} between "
            f"ranks 0 and {distances.argmax()}"
        )


def _named(key: Key) -> str:
    name, part = key
    return name if part == "weight" else f"AdamW's {part} of {name}"
