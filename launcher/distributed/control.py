"""What passes between the loop and the process that it runs in."""

from dataclasses import dataclass
from typing import Self

from launcher.runs.records import Attempt, Reached


@dataclass
class Control:
    token_budget: int | None = None
    """Set after an attempt ran out of memory; it then overrides the plan."""
    activation_checkpointing: bool = False
    """Likewise."""
    engine: str | None = None
    """Likewise, by its name."""
    tiled_mlp: bool = False
    offloaded_layers: int = 0
    reached: Reached | None = None
    """In the latest micro-batch. It says how wrong the estimate was, if the memory runs out."""
    training: bool = False
    """Set by the loop before its first step. Until then a stop signal ends the rank at once."""
    stop_signal: int = 0
    """The signal that asked this rank to stop, if any."""
    progress: int = 0

    @classmethod
    def of(cls, attempt: Attempt) -> Self:
        return cls(
            attempt.token_budget,
            attempt.activation_checkpointing,
            attempt.engine,
            attempt.tiled_mlp,
            attempt.offloaded_layers,
        )

    def heartbeat(self) -> None:
        """Say that this rank does not hang."""
        self.progress += 1
