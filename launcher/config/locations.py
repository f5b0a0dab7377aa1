"""Paths of the config, made absolute against the file that names them."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from launcher.config.fields import Location
from launcher.config.shapes import Shape

_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_FILE = re.compile(r".*\.(\w*json\w*|[ct]sv|parquet|arrow|gz|txt|ya?ml|jinja2?|j2|xlsx?)", re.I)
_VARIABLE = re.compile(r"\$\{(\w+)\}|(?<![^/])\$(\w+)(?![^/])")
_used: ContextVar[set[str]] = ContextVar("used")


@contextmanager
def variables_used() -> Iterator[set[str]]:
    """Collects the names of the environment variables that paths are made of meanwhile."""
    names: set[str] = set()
    token = _used.set(names)
    try:
        yield names
    finally:
        _used.reset(token)


def absolute(text: str, folder: Path) -> Path:
    """`~`, `${NAME}` and a `$NAME` that is a whole part of the path are expanded."""
    used = _used.get(set())

    def expand(match: re.Match[str]) -> str:
        name = match[1] or match[2]
        if not os.environ.get(name):
            raise ValueError(f"the environment variable {name} is not set.")
        used.add(name)
        return os.environ[name]

    if not text.strip() or re.search(r"[\x00-\x1f]", text):
        raise ValueError("a path must not be empty, or hold line breaks or control characters.")
    if text.partition("/")[0] == "~":
        used.add("HOME")
    # Unlike Path's methods, these leave an unknown ~user and symbolic links as they are.
    expanded = os.path.expanduser(_VARIABLE.sub(expand, text))  # noqa: PTH111
    path = Path(os.path.normpath(folder / expanded))
    if max(len(os.fsencode(part)) for part in path.parts) > 255 or len(str(path)) > 4000:
        raise ValueError("the path is too long.")
    return path


def default_cache() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    home = Path(os.environ.get("HF_HOME") or caches / "huggingface")
    return home.expanduser().absolute() / "launcher"


def locate(text: str, kind: Location, folder: Path) -> str:
    if kind is Location.CODE:
        file, _, name = text.rpartition(":")
        return f"{absolute(file, folder)}:{name}" if file.endswith(".py") else text
    path = absolute(text, folder)
    could_be_name = kind is Location.PATH_OR_NAME and _NAME.fullmatch(text)
    # One that exists only in the working directory was meant as a path, and is reported missing.
    on_disk = os.path.lexists(path) or os.path.lexists(text)
    return text if could_be_name and not _FILE.fullmatch(text) and not on_disk else str(path)


def map_locations(
    value: Any, change: Callable[[str, str, Location], str], shape: Shape, key: str = ""
) -> Any:
    """A copy in which `change(key, text, kind)` has replaced each value marked as a Location."""
    if isinstance(value, BaseModel):
        section = Shape.of(type(value))
        changed = {
            name: map_locations(item, change, child, f"{key}.{name}".lstrip("."))
            for name, item in value
            if name in value.model_fields_set and (child := section.child(name))
        }
        return value.model_copy(update=changed)
    if isinstance(value, list | tuple):
        items = (map_locations(item, change, shape, f"{key}.{i}") for i, item in enumerate(value))
        return type(value)(items)
    if isinstance(value, str | Path) and shape.location and value not in shape.choices:
        return type(value)(change(key, str(value), shape.location))
    return value
