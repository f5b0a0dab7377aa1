"""The chat templates that the installed TRL ships."""

import importlib.util
from pathlib import Path

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"


def source(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
