"""What the loop needs of a task."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import Tensor, nn

from launcher.data.cache import Examples


class Task(Protocol):
    module: nn.Module
    """What an engine wraps. Called with a micro-batch, it gives each example's summed loss."""
    packs: bool
    """Whether a micro-batch may hold several examples."""

    def verify(self, forward: Callable[..., Tensor]) -> list[str]:
        """Try the shortcuts on the wrapped module, drop those that are wrong, and say which."""

    def count(self, examples: Examples, indices: Sequence[int]) -> int:
        """What the summed loss of these examples is divided by."""

    def micro_batch(self, examples: Examples, turn: Sequence[Sequence[int]], rank: int) -> Any:
        """The batch of the examples `turn[rank]`. If there are none, one whose loss is unused."""
