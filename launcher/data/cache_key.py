"""Names the cache's entry for some data after all that its tokens depend on."""

import json
import os
import re
from pathlib import Path

import xxhash

from launcher import manifest
from launcher.artifacts.files import SETTINGS, config_name, file_names, matching
from launcher.artifacts.pinned import PinnedModel
from launcher.config.data import TEMPLATES
from launcher.config.schema import Config
from launcher.data import formats, sources, tokenizer
from launcher.data.cache import FORMAT
from launcher.runs.plan import PinnedData

_TOKENIZER_FILES = re.compile(
    r"token|vocab|merges|chat_template|^config\.json$|\.(model|py|jinja)$"
)
_IN_THE_FILES = {"train", "eval", "corpus", "columns", "template", "transform", "max_rows"}
"""The settings that count by what they were resolved to."""


def pin(
    config: Config,
    model: PinnedModel,
    located: PinnedData | None = None,
    init_from: PinnedModel | None = None,
) -> PinnedData:
    """The files with their cache folder. `located` spares hashing them a second time.

    With `init_from`, that adapter's tokenizer is used, and otherwise the one that `located` names.
    """
    data = located or sources.locate(config)
    if init_from:
        folder = tokenizer.adapter_folder(init_from)
        notes = [*data.notes, tokenizer.origin(init_from, folder)]
        data = data.model_copy(update={"tokenizer": folder, "notes": notes})
    entry = data.cache / _key(config, model, data)
    if entry.is_dir() and not os.access(entry, os.R_OK | os.X_OK):  # Someone else's private data.
        entry = entry.with_name(f"{entry.name}-{os.getuid()}")
    return data.model_copy(update={"cache": entry})


def _key(config: Config, model: PinnedModel, data: PinnedData) -> str:
    folder = model.path
    files = {
        path.name: manifest.digest(path)
        for path in [*folder.glob("*"), *folder.glob("additional_chat_templates/*")]
        if _TOKENIZER_FILES.search(path.name) and path.is_file()
    }
    content = [
        [
            formats.suffix(file.path),
            file.model_dump(exclude={"path", "size", "modified", "transformed"}),
        ]
        for file in data.inputs
    ]
    settings = config.data.model_dump(mode="json", exclude={*_IN_THE_FILES, "shuffle", "cache"})
    settings["long_rows"] = config.long_rows
    if not config.data.system_prompt:
        del settings["system_prompt"]
    if data.template and config.data.template in TEMPLATES:  # It is fitted, unlike a file.
        settings["template"] = config.data.template
    parts = [FORMAT, files, config.model.new_tokens, data.template or config.data.template]
    if config.data.transform:
        settings["transform"] = config.plugins["data.transform"].digest
    if data.tokenizer:
        parts.append(_companions(data.tokenizer))
    parts += config.task.cache_key(config, model, data)
    parts += [model.head.model_dump()] if model.head else []
    return xxhash.xxh3_128_hexdigest(
        json.dumps([parts, content, settings], sort_keys=True).encode()
    )


def _companions(adapter: Path) -> dict[str, str]:
    names = set(matching(file_names(adapter), SETTINGS)) - {config_name(adapter=True)}
    return {name: manifest.digest(adapter / name) for name in names}
