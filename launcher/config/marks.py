"""The lines that `init` marked for the user to confirm, and that are still marked."""

import re
from collections.abc import Callable, Iterator
from itertools import takewhile
from pathlib import Path

from launcher import secrets
from launcher.config import tree
from launcher.config.schema import Config
from launcher.errors import InputError

MARK = "TODO:"


def still_marked(config: Config, place: Callable[[str], str] | None) -> Iterator[str]:
    """A warning for each value that comes from such a line, and so from no override."""
    if not place:
        return
    files: dict[str, list[str]] = {}
    for key in _given(config):
        file, _, number = place(key).rpartition(":")
        if not number.isdigit():
            continue
        if file not in files:
            files[file] = _lines(Path(file))
        *above, own = files[file][: int(number)] or [""]
        comments = [*takewhile(lambda line: line.startswith("#"), reversed(above))][::-1]
        said = re.search(rf"^# {MARK}(.*)", "\n".join(comments), re.MULTILINE | re.DOTALL)
        if said and own.startswith(f"{key.rpartition('.')[2]}:"):
            text = " ".join(said[1].replace("\n#", " ").split())
            text = "" if secrets.holds_secret(text) else f": {text.rstrip('.')}"
            yield f"{key}: is marked TODO{text}. Confirm the value, and delete the comment."


def _given(config: Config) -> Iterator[str]:
    for name, section in config:
        for key in sorted(getattr(section, "model_fields_set", ())):
            yield f"{name}.{key}"


def _lines(path: Path) -> list[str]:
    try:
        # A pipe has been read already, and opening it again could wait for ever.
        text = tree.read_text(path) if path.is_file() else ""
    except InputError:
        return []
    return [line.strip() for line in text.splitlines()]
