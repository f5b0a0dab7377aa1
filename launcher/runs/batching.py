"""How a model takes the examples of a micro-batch."""

from typing import Literal

from pydantic import BaseModel

Mode = Literal["packed", "padded", "single"]
_WORDS: dict[Mode, str] = {
    "packed": "packed end to end",
    "padded": "padded, in batches of like length",
    "single": "one example at a time",
}


class Batching(BaseModel):
    mode: Mode
    reason: str | None = None
    """Why no better mode is right for this model."""

    def __str__(self) -> str:
        return _WORDS[self.mode] + (f", because {self.reason}" if self.reason else "")
