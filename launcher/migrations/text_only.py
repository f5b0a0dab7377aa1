"""Adapters and checkpoints whose names are those of a multimodal model's language model alone.

The last release trained that class where transformers has one, and so do other trainers.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

_ADAPTER = "base_model.model."


@dataclass(frozen=True)
class Renaming:
    moved: dict[str, str] = field(default_factory=dict)
    """For each former path of a module, its path in the released class."""

    def name(self, former: str) -> str:
        """Of a module or a tensor, in a model or in an adapter's file. Today's names stay."""
        own = former.removeprefix(_ADAPTER)
        for old, new in self.moved.items():
            if f"{own}.".startswith(f"{old}."):
                return former.removesuffix(own) + new + own.removeprefix(old)
        return former

    def keys(self, stored: Iterable[str]) -> dict[str, str]:
        """A file's keys, by today's names."""
        return {self.name(key): key for key in stored}
