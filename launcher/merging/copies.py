"""Which files a merge copies from the base and the adapters. No torch is imported here."""

import json
from fnmatch import fnmatch
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.artifacts import heads
from launcher.artifacts.files import read_settings
from launcher.errors import InputError
from launcher.merging import known
from launcher.merging.report import REPORT_FILE

if TYPE_CHECKING:
    from launcher.merging.inputs import AdapterFiles

_NEVER_MISSED = (
    *("*.safetensors", "*.bin", "*.index.json", "*.pt", "*.pth", "*.ckpt", "*.h5", "*.msgpack"),
    *("*.gguf", "*.onnx*", "*.ot", "*.tflite", "adapter_config.json"),
    *("trainer_state.json", "*_results.json", "events.out.*", "*.log", "*.pkl", "latest"),
    *("zero_to_fp32.py", "config.json", "generation_config.json", "README.md", REPORT_FILE, ".*"),
)
"""Weights, what trainers leave, and what a merge writes itself."""
_TOKENIZER = ("tokenizer.json", "special_tokens_map.json", "added_tokens.json")
_USES = ("reranker_config.json", "modules.json", "*sentence*.json", "[1-9]_*/*")
_TEMPLATES = ("chat_template.*", "additional_chat_templates/*")


def gathered(base: Path, adapters: "list[AdapterFiles]") -> dict[str, Path]:
    """By its name in the output, the file to copy."""
    files = known.model_files(base)
    for origin in reversed(origins(adapters)):
        own = known.model_files(origin)
        # The base's would take precedence over their equals in the adapter's tokenizer.
        if "tokenizer_config.json" in own:
            stale = _TOKENIZER + (_TEMPLATES if template(origin) else ())
            files = {name: path for name, path in files.items() if not _matches(name, stale)}
        if heads.FILE in own:  # What told how to use the base does not hold for a classifier.
            files = {name: path for name, path in files.items() if not _matches(name, _USES)}
        elif own.keys() & {"modules.json", "reranker_config.json"}:
            files.pop(heads.FILE, None)
        files |= own
    return files


def left_behind(base: Path, adapters: "list[AdapterFiles]") -> list[str]:
    """The names of the unknown files beside the known ones, which the user might miss."""
    names: set[str] = set()
    for folder in {base, *map(_origin, adapters)}:
        own = set(known.model_files(folder).values())
        for place in {folder, *(path.parent for path in own)}:
            files = (path for path in place.iterdir() if path.is_file() and path not in own)
            names.update(str(path.relative_to(folder)) for path in files)
    return sorted(name for name in names if not _matches(name, _NEVER_MISSED))


def check(base: Path, adapters: "list[AdapterFiles]") -> None:
    """Refuses files that do not go together."""
    chosen, *others = folders = origins(adapters)
    tokens = added_tokens(chosen) if others else {}
    for other in others:
        for number, token in added_tokens(other).items():
            if tokens.get(number) != token:
                raise InputError(
                    f"Token {number} is {token!r} in {other}, but {tokens.get(number)!r} in "
                    f"{chosen}. Adapters with different new tokens cannot be combined."
                )
    if others:
        _require_one_template(base, folders)
    files = gathered(base, adapters)
    if "modules.json" in files:
        _require_modules(files["modules.json"], list(files))


def _require_one_template(base: Path, folders: list[Path]) -> None:
    """An adapter without a template of its own was trained with the base's, if with any."""
    used = {folder: template(folder) or template(base) for folder in folders}
    telling = [one for one in folders if used[one] or (one / "tokenizer_config.json").is_file()]
    if other := next((one for one in telling if used[one] != used[telling[0]]), None):
        raise InputError(
            f"The chat templates of {telling[0]} and {other} differ, and a merged model has only "
            "one. If one suits both adapters, put it into both folders as chat_template.jinja. "
            "Otherwise merge them apart."
        )


def _require_modules(listing: Path, names: list[str]) -> None:
    try:
        modules = json.loads(listing.read_text(encoding="utf-8-sig"))
        places = [one["path"] + "/" for one in modules if not one["type"].endswith("Normalize")]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{listing} is not a list of modules. Copy it there again.") from None
    for place in places:
        if place != "/" and not any(name.startswith(place) for name in names):
            raise InputError(
                f"{listing} lists {place[:-1]}, which is missing. Copy that folder there too."
            )


def origins(adapters: "list[AdapterFiles]") -> list[Path]:
    """In order of precedence: the tokenizer with the most tokens, then as the user named them."""
    folders = list(map(_origin, adapters))
    # A large tokenizer takes a moment to read.
    return sorted(folders, key=lambda one: -len(added_tokens(one))) if folders[1:] else folders


def added_tokens(folder: Path) -> dict[int, str]:
    if (folder / "tokenizer.json").is_file():
        added = read_settings(folder, "tokenizer.json").get("added_tokens", [])
        return {token["id"]: token["content"] for token in added}
    if (folder / "added_tokens.json").is_file():
        return {n: token for token, n in read_settings(folder, "added_tokens.json").items()}
    return {}


def template(folder: Path) -> Any:
    if (file := folder / "chat_template.jinja").is_file():
        return file.read_text(encoding="utf-8-sig", errors="replace")
    for name in ("chat_template.json", "tokenizer_config.json"):
        if (folder / name).is_file():
            return read_settings(folder, name).get("chat_template")
    return None


def stop_tokens(adapter: "AdapterFiles") -> list[int]:
    """Those of a run that has no result yet, whose generation config would hold them."""
    if not adapter.run or adapter.run.adapter.is_dir():
        return []
    from launcher.data.cache import Prepared

    return list(Prepared(adapter.run.plan().data.cache).stop_token_ids)


def _origin(adapter: "AdapterFiles") -> Path:
    """The folder with the adapter's tokenizer, which checkpoints and rounds do not repeat."""
    if not adapter.run or adapter.is_result or adapter.folder.parent == adapter.run.path:
        return adapter.folder
    if adapter.run.adapter.is_dir():
        return adapter.run.adapter
    from launcher.data.cache import Prepared

    return Prepared(adapter.run.plan().data.cache).tokenizer_folder


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)
