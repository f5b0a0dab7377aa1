"""How the ranks go through the checks together."""

from collections.abc import Callable

from launcher.distributed.main_rank import on_main
from launcher.distributed.world import World
from launcher.doctor.folder import Scratch
from launcher.doctor.report import Diagnosis, blockers


def take(scratch: Scratch, world: World, name: str, check: Callable[[], Diagnosis | None]) -> None:
    """All ranks run the check, unless it is done or needs a failed one. Rank 0's verdict counts."""
    done = on_main(world, scratch.checks)
    if name not in done and not blockers(name, done):
        verdict = check()
        on_main(world, lambda: scratch.post(*filter(None, [verdict])))
