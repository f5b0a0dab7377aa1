"""What makes rows ask the same, so that they belong in the same split.

Series rest on these hashes for good: a change would hand held-out rows to training.
"""

import json
import unicodedata
from typing import Any

import xxhash

from launcher.data.preferences import Preference
from launcher.data.questions import PromptRow
from launcher.data.retrieval import Query
from launcher.data.shapes import Conversation

_GREETING = 16
"""With fewer bytes than this, the user has not asked anything yet, if the conversation goes on."""


def prompt_hash(row: str | Conversation | Preference | Query | PromptRow) -> int:
    if isinstance(row, PromptRow):
        row = row.as_training_row
    if isinstance(row, Preference):
        row = row.chosen._replace(trained=row.chosen.trained[:1])
    asked = _asked(row) if isinstance(row, Conversation) else getattr(row, "text", row)
    text = json.dumps(_folded(asked), sort_keys=True, default=str)
    return xxhash.xxh3_64_intdigest(text.encode())


def _asked(row: Conversation) -> list[Any]:
    """All before the first trained answer. A row in which no user speaks counts whole."""
    before, said = [], 0
    for place, message in enumerate(row.messages):
        if place not in row.trained:
            before.append(message)
            if message["role"] == "user":
                said += len(_folded(message["content"] + message.get("input", "")).encode())
        elif said >= _GREETING or place == row.trained[-1]:
            break
    return [before if said else row.messages, row.tools]


def _folded(value: Any) -> Any:
    if isinstance(value, str):
        return " ".join(unicodedata.normalize("NFC", value).casefold().split())
    if isinstance(value, dict):
        return {key: _folded(item) for key, item in value.items()}
    return list(map(_folded, value)) if isinstance(value, list) else value
