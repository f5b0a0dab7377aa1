"""A run's `adapter/` or `model/` from before manifests."""

import json
from contextlib import suppress
from pathlib import Path

from launcher import manifest
from launcher.artifacts.damage import is_weights
from launcher.artifacts.files import file_names, matching, weight_names
from launcher.manifest import Survey
from launcher.migrations import unlisted

_WRITTEN = (
    *("adapter_model.safetensors", "adapter_model.bin", "adapter_config.json"),
    *("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json"),
    *("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"),
    *("special_tokens_map.json", "added_tokens.json", "tokenizer.model", "chat_template.jinja"),
)
_UNREADABLE = (OSError, ValueError, KeyError, TypeError)


def survey(folder: Path, cache: Path | None) -> Survey:
    """`cache` is the run's entry in the token cache."""
    present = matching(manifest.names(folder), _WRITTEN)
    weights, config = _required(folder)
    sizes = {
        name: _size(folder / name) for name in [*weights, config, *_tokenizer(cache), *present]
    }
    sizes |= {name: size for name, size in _stock(folder).items() if matching([name], _WRITTEN)}
    found = unlisted.survey(folder, sizes, folder / weights[-1])
    # Only a checksum can speak against weights, whose files may be hours apart.
    found.changed = [name for name in found.changed if not is_weights(name)]
    return found


def _required(folder: Path) -> tuple[list[str], str]:
    if folder.name == "adapter":
        return ["adapter_model.safetensors"], "adapter_config.json"
    with suppress(OSError, ValueError):
        return weight_names(folder, file_names(folder), adapter=False), "config.json"
    return ["model.safetensors"], "config.json"


def _tokenizer(cache: Path | None) -> list[str]:
    """The files that were copied from the token cache, as far as that still tells."""
    names: list[str] = []
    with suppress(*_UNREADABLE):
        if cache and (written := manifest.read(cache)):
            names = [name.partition("tokenizer/")[2] for name in written.files]
        elif cache:
            names = matching(manifest.names(cache / "tokenizer"), _WRITTEN)
    return ["tokenizer_config.json", *filter(None, names)]


def _stock(folder: Path) -> dict[str, int]:
    """A series noted the size of each file when the run met the gate."""
    prefix = f"{folder.name}/"
    with suppress(*_UNREADABLE):
        sizes = dict(json.loads((folder.parent / "state/stock.json").read_bytes())["sizes"])
        return {k.removeprefix(prefix): int(v) for k, v in sizes.items() if k.startswith(prefix)}
    return {}


def _size(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0
