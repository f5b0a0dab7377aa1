"""Which files a merge copies from the base and the adapters. No torch is imported here."""

from fnmatch import fnmatch
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.merging.headers import read_json
from launcher.merging.report import REPORT_FILE

if TYPE_CHECKING:
    from launcher.merging.inputs import AdapterFiles

_WEIGHTS = (
    "*.safetensors",
    "*.bin",
    "*.index.json",
    "*.pt",
    "*.pth",
    "*.ckpt",
    "*.h5",
    "*.msgpack",
    "*.gguf",
    "*.onnx*",
    "*.ot",
    "*.tflite",
)
_TRAINING = (
    "trainer_state.json",
    "*_results.json",
    "events.out.*",
    "*.log",
    "*.jsonl",
    "*.pkl",
    "latest",
    "zero_to_fp32.py",
)
_WRITTEN_HERE = ("config.json", "generation_config.json", "README.md", REPORT_FILE)
_LEFT_BEHIND = (*_WEIGHTS, *_TRAINING, *_WRITTEN_HERE, "adapter_config.json", ".*")
_TOKENIZER = ("tokenizer.json", "special_tokens_map.json", "added_tokens.json")
_TEMPLATES = ("chat_template.*", "additional_chat_templates/*")


def gathered(base: Path, adapters: "list[AdapterFiles]") -> dict[str, Path]:
    """By its name in the output, the file to copy."""
    files = _files(base)
    for origin in reversed(origins(adapters)):
        own = _files(origin)
        # The base's would take precedence over their equals in the adapter's tokenizer.
        if "tokenizer_config.json" in own:
            stale = _TOKENIZER + (_TEMPLATES if template(origin) else ())
            files = {name: path for name, path in files.items() if not _matches(name, stale)}
        files |= own
    return files


def origins(adapters: "list[AdapterFiles]") -> list[Path]:
    """In order of precedence: the tokenizer with the most tokens, then as the user named them."""
    folders = list(map(_origin, adapters))
    # A large tokenizer takes a moment to read.
    return sorted(folders, key=lambda one: -len(added_tokens(one))) if folders[1:] else folders


def added_tokens(folder: Path) -> dict[int, str]:
    if (file := folder / "tokenizer.json").is_file():
        return {token["id"]: token["content"] for token in read_json(file).get("added_tokens", [])}
    file = folder / "added_tokens.json"
    return {number: token for token, number in read_json(file).items()} if file.is_file() else {}


def template(folder: Path) -> Any:
    if (file := folder / "chat_template.jinja").is_file():
        return file.read_text(encoding="utf-8-sig", errors="replace")
    files = (folder / name for name in ("chat_template.json", "tokenizer_config.json"))
    return next((read_json(file).get("chat_template") for file in files if file.is_file()), None)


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


def _files(folder: Path) -> dict[str, Path]:
    paths = [path for path in folder.iterdir() if not _matches(path.name, _LEFT_BEHIND)]
    paths += folder.glob("additional_chat_templates/*")
    if (folder / "modules.json").is_file():
        # sentence-transformers numbers its modules' folders: 1_Pooling, 2_Dense.
        paths += folder.glob("[0-9]*_*/**/*")
    return {str(path.relative_to(folder)): path for path in paths if path.is_file()}
