"""What passes between the loop and the process that it runs in."""

from dataclasses import dataclass


@dataclass
class Control:
    token_budget: int | None = None
    """Set after an attempt ran out of memory; it then overrides the plan."""
    activation_checkpointing: bool = False
    """Likewise."""
    engine: str | None = None
    """Likewise, by its name."""
    training: bool = False
    """Set by the loop before its first step. Until then a stop signal ends the rank at once."""
    stop_signal: int = 0
    """The signal that asked this rank to stop, if any."""
    progress: int = 0

    def heartbeat(self) -> None:
        """Say that this rank does not hang."""
        self.progress += 1
