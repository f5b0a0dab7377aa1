"""The chat template, also where readers from before `chat_template.jinja` look for it."""

import json
from pathlib import Path

from launcher.artifacts.files import read_settings

_SETTINGS = "tokenizer_config.json"


def repeat_in_settings(folder: Path) -> None:
    files = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    files = {"default": folder / "chat_template.jinja"} | files
    if not (files["default"].is_file() and (folder / _SETTINGS).is_file()):
        return
    texts = {name: path.read_text("utf-8-sig", "replace") for name, path in files.items()}
    named = [{"name": name, "template": text} for name, text in texts.items()]
    template = named if len(named) > 1 else texts["default"]
    settings = read_settings(folder, _SETTINGS) | {"chat_template": template}
    text = json.dumps(settings, indent=2, ensure_ascii=False) + "\n"
    (folder / _SETTINGS).write_text(text, encoding="utf-8")
