"""Making room for what a job writes, without deleting a file that is someone else's."""

import os
import re
import shutil
from itertools import count
from pathlib import Path

from launcher import atomic


def clear_partials(folder: Path) -> None:
    """The hidden folders that a killed writer left."""
    for path in folder.glob(atomic.PARTIAL):
        if re.fullmatch(r"\..+\.[0-9a-f]{8}\.partial", path.name):
            shutil.rmtree(path, ignore_errors=True)  # It refuses links and files.


def set_aside(path: Path, place: Path, reason: str) -> None:
    """Move whatever is at `path` to `place` or, if that is taken, to a numbered name beside it."""
    if os.path.lexists(path):
        places = (place.with_name(f"{place.name}.{number}") for number in count(2))
        while os.path.lexists(place):
            place = next(places)
        place.parent.mkdir(parents=True, exist_ok=True)
        path.rename(place)
        print(f"warning: {path} is not used, because {reason}. It is now {place}.", flush=True)
