"""What tokenizes a task's rows."""

from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Protocol

from launcher.artifacts.pinned import PinnedModel
from launcher.config.schema import Config
from launcher.data.formats import Record
from launcher.data.tokens import Encoded
from launcher.runs.plan import PinnedData


class AnyEncoder(Protocol):
    """`kinds` are those that `encode` noted in the statistics of all rows."""

    tokenizer: Any
    new_token_ids: list[int]
    max_length: int
    limit: str
    """`max_length` in words, up to where a message closes the bracket."""
    warnings: list[str]

    def encode(self, file: int, records: list[Record]) -> Encoded: ...

    def notes(self, kinds: set[str]) -> list[str]: ...

    def stop_token_ids(self, kinds: set[str]) -> list[int]: ...

    def save(self, folder: Path, kinds: set[str]) -> None:
        """The tokenizer, and whatever else the result's users need beside it."""


def encoder_for(config: Config, model: PinnedModel, data: PinnedData) -> AnyEncoder:
    encoder: AnyEncoder = resolve_name(config.task.encoder)(config, model, data)
    return encoder
