"""What rank 0 does on behalf of all."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch.distributed as dist

from launcher import events
from launcher.distributed.world import World
from launcher.errors import InputError, RunError, is_out_of_room

Result = TypeVar("Result")


def on_main(world: World, work: Callable[[], Result]) -> Result:
    """Run on rank 0 while the others wait. All get its result, or all raise its known error."""
    outcome: list[Any] = [None]
    if world.main:
        try:
            with room_needed():
                outcome[0] = work()
        except (InputError, RunError) as error:
            outcome[0] = error
    if world.size > 1:
        dist.broadcast_object_list(outcome, device=world.device)
        dist.barrier()  # Rank 0's broadcast may return before the others have it.
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    result: Result = outcome[0]
    return result


@contextmanager
def room_needed() -> Iterator[None]:
    """Trying again does not help against a full disk."""
    try:
        yield
    except OSError as error:
        if not is_out_of_room(error):
            raise
        raise RunError(
            f"The run folder has no room left ({error.strerror}). Earlier checkpoints are intact: "
            "free some space and submit again."
        ) from error


def warn(world: World, message: str) -> None:
    if world.main:
        events.warn(message)
