"""Reading and changing what a model's JSON files say, without the libraries."""

from collections.abc import Iterable
from typing import Any

Settings = dict[str, Any]


def of_text(settings: Settings) -> Settings:
    """A multimodal model keeps those of its language model apart."""
    return settings | (settings.get("text_config") or {})


def set_dtype(settings: Settings, name: str) -> None:
    settings.setdefault("dtype", name)
    for part in [settings, *(one for one in settings.values() if isinstance(one, dict))]:
        part.update({key: name for key in ("dtype", "torch_dtype") if key in part})


def set_vocabulary(settings: Settings, size: int) -> None:
    (settings.get("text_config") or settings)["vocab_size"] = size
    if "vocab_size" in settings:
        settings["vocab_size"] = size


def token_ids(*settings: int | Iterable[int] | dict[str, list[int]] | None) -> list[int]:
    """Each once. A setting may hold one, a list of them, or a list for each layer."""
    found: list[int] = []
    for one in settings:
        if isinstance(one, dict):
            found += token_ids(*one.values())
        elif one is not None:
            found += [one] if isinstance(one, int) else one
    return list(dict.fromkeys(found))


def set_pad_token(settings: dict[str, Any], token: int | None) -> None:
    settings["pad_token_id"] = (settings.get("text_config") or settings)["pad_token_id"] = token
