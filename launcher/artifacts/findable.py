"""The name under which other people find a model, which a folder of the user's does not tell."""

import re
from contextlib import suppress
from typing import NamedTuple

from launcher.artifacts.pinned import PinnedModel

_SNAPSHOT = re.compile(r".*/models--([\w.-]+?)--([\w.-]+)/snapshots/([0-9a-f]{40})")
_CLONE = re.compile(r"url = \S*(?:huggingface\.co|hf\.co)[/:]([\w.-]+/[\w.-]+?)(?:\.git)?/?$", re.M)


class HubName(NamedTuple):
    name: str
    revision: str | None = None


def hub_name(model: PinnedModel, stated: str | None = None) -> HubName | None:
    """That of a hub model, the `stated` one, or that of a folder in the hub's cache or a clone."""
    if model.revision:
        return HubName(model.name, model.revision)
    if stated:
        return HubName(stated)
    if found := _SNAPSHOT.fullmatch(str(model.path.resolve())):
        return HubName(f"{found[1]}/{found[2]}", found[3])
    with suppress(OSError):
        if found := _CLONE.search((model.path / ".git" / "config").read_text(errors="replace")):
            return HubName(found[1])
    return None
