"""Making room for what a job writes, without deleting a file that is someone else's."""

import os
import re
from itertools import count
from pathlib import Path

from launcher import atomic, events, manifest

_WRITTEN = re.compile(
    r"(adapter_model|pytorch_model|optimizer|model(-\d+-of-\d+)?)\.(safetensors|bin)(\.index\.json)?"
    r"|(adapter_config|config|checkpoint|client)\.json|metrics\.jsonl"
    r"|\.tmp\w{6}|\..+\.partial"  # safetensors' temporary files, and ours
)


def clear_partials(folder: Path) -> None:
    """The hidden folders that a killed writer left. They list no files yet, so names must do."""
    for path in folder.glob(atomic.PARTIAL):
        if path.is_dir() and not path.is_symlink():
            own = [name for name in manifest.names(path) if _WRITTEN.fullmatch(Path(name).name)]
            manifest.remove(path, own)


def set_aside(path: Path, place: Path, reason: str) -> None:
    """Move whatever is at `path` to `place` or, if that is taken, to a numbered name beside it."""
    if os.path.lexists(path):
        places = (place.with_name(f"{place.name}.{number}") for number in count(2))
        while os.path.lexists(place):
            place = next(places)
        place.parent.mkdir(parents=True, exist_ok=True)
        path.rename(place)
        events.warn(f"{path} is not used, because {reason}. It is now {place}.")
