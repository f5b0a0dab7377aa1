"""Telling damage from an edit. People edit a model's card and settings, but not its weights."""

import json
import re
from pathlib import Path

from launcher.artifacts import header
from launcher.manifest import Survey

CARD = "README.md"


def is_weights(name: str) -> bool:
    return name.endswith((".safetensors", ".bin"))


def first_damage(found: Survey, weights: bool = True) -> str | None:
    """Why the folder cannot be used as a model or adapter, if it cannot."""
    for name, size in found.sizes.items():
        path = found.folder / name
        if name == CARD or (is_weights(name) and not weights):
            continue
        if name in found.missing or not path.is_file():
            return f"{path} is missing"
        if is_weights(name):
            if is_cut_short(path, size):
                return f"{path} is cut short or damaged"
            if name in found.changed:
                return f"{path} no longer holds the weights that were written"
        elif (name in found.changed or not found.hashed) and not _is_well_formed(path, size):
            return f"{path} is cut short or damaged"
    return None


def is_cut_short(weights: Path, size: int) -> bool:
    if weights.suffix != ".safetensors":
        return weights.stat().st_size < size
    try:
        header.entries(weights)
    except ValueError:
        return weights.stat().st_size <= size
    return False


def _is_well_formed(path: Path, size: int) -> bool:
    content = path.read_bytes()
    try:
        if path.suffix == ".json":
            json.loads(content)
            return True
        if path.suffix == ".jinja":
            return b"\0" not in content and _is_template(content.decode("utf-8-sig"))
    except ValueError:
        return False
    # What a crash leaves in a file is zeros.
    return len(content) >= size and bytes(16) not in content


def _is_template(text: str) -> bool:
    import jinja2

    # The tag is transformers' own.
    plain = re.sub(r"{%[-+]?\s*(end)?generation\s*[-+]?%}", "", text)
    try:
        return bool(jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain).body)
    except jinja2.TemplateSyntaxError:
        return False
