"""All that a model's folder holds besides weights: config, tokenizer, stop tokens, code."""

import json
import shutil
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from launcher.errors import InputError
from launcher.merging import configs
from launcher.merging.headers import read_json
from launcher.merging.inputs import AdapterFiles, Job
from launcher.merging.placement import Placement
from launcher.merging.report import REPORT_FILE
from launcher.merging.writing import Merged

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


def check(job: Job) -> list[str]:
    """Refuses files that do not go together, before any weights are written. Returns warnings."""
    chosen, *others = _origins(job)
    tokens, warnings = _added_tokens(chosen), []
    for other in others:
        for number, token in _added_tokens(other).items():
            if tokens.get(number) != token:
                raise InputError(
                    f"Token {number} is {token!r} in {other}, but {tokens.get(number)!r} in "
                    f"{chosen}. Adapters with different new tokens cannot be combined."
                )
        if _template(other) and _template(other) != _template(chosen):
            warnings.append(
                f"The chat templates of {chosen} and {other} differ. The first is used."
            )
    files = _gathered(job)
    listing = files.get("modules.json")
    for module in json.loads(listing.read_text(encoding="utf-8-sig")) if listing else []:
        needs_files = module["path"] and not module["type"].endswith("Normalize")
        if needs_files and not any(name.startswith(module["path"] + "/") for name in files):
            raise InputError(
                f"{listing} lists {module['path']}, which is missing. Copy that folder there too."
            )
    return warnings


def _origins(job: Job) -> list[Path]:
    """In order of precedence: the tokenizer with the most tokens, then as the user named them."""
    return sorted(map(_origin, job.adapters), key=lambda folder: -len(_added_tokens(folder)))


def _added_tokens(folder: Path) -> dict[int, str]:
    if (file := folder / "tokenizer.json").is_file():
        return {token["id"]: token["content"] for token in read_json(file).get("added_tokens", [])}
    file = folder / "added_tokens.json"
    return {number: token for token, number in read_json(file).items()} if file.is_file() else {}


def _gathered(job: Job) -> dict[str, Path]:
    files = _files(job.base.path)
    for origin in reversed(_origins(job)):
        own = _files(origin)
        # The base's would take precedence over their equals in the adapter's tokenizer.
        if "tokenizer_config.json" in own:
            stale = _TOKENIZER + (_TEMPLATES if _template(origin) else ())
            files = {name: path for name, path in files.items() if not _matches(name, stale)}
        files |= own
    return files


def write(job: Job, placement: Placement, merged: Merged, dtype: str, folder: Path) -> list[str]:
    """Returns warnings."""
    origins, files = _origins(job), _gathered(job)
    for name, path in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / name)
    _write_json(folder / "config.json", configs.model_config(job, placement, merged, dtype))
    warnings = []
    stops = [stop for adapter in job.adapters for stop in _run_stop_tokens(adapter)]
    if any((origin / "tokenizer_config.json").is_file() for origin in origins):
        try:
            tokenizer = AutoTokenizer.from_pretrained(
                folder, trust_remote_code=job.trust_remote_code
            )
        except Exception as error:
            warnings.append(f"The adapter's tokenizer came along, but does not load: {error}")
        else:
            stops += configs.stop_tokens(tokenizer)
            rows = getattr(placement.base.model.config.get_text_config(), "vocab_size", None)
            if rows and len(tokenizer) > rows:
                warnings.append(
                    f"The tokenizer has {len(tokenizer)} tokens, but the model only {rows} rows "
                    "for them: the adapter was saved without its resized embeddings."
                )
    if settings := configs.generation_config(job, placement, origins, stops):
        _write_json(folder / "generation_config.json", settings)
    return warnings


def _origin(adapter: AdapterFiles) -> Path:
    """The folder with the adapter's tokenizer, which checkpoints and rounds do not repeat."""
    if not adapter.run or adapter.folder.parent == adapter.run.path:
        return adapter.folder
    if adapter.run.adapter.is_dir():
        return adapter.run.adapter
    from launcher.data.cache import Prepared

    return Prepared(adapter.run.plan().data.cache).tokenizer_folder


def _run_stop_tokens(adapter: AdapterFiles) -> list[int]:
    if not adapter.run or adapter.run.adapter.is_dir():
        return []
    from launcher.data.cache import Prepared

    return list(Prepared(adapter.run.plan().data.cache).stop_token_ids)


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def _files(folder: Path) -> dict[str, Path]:
    paths = [path for path in folder.iterdir() if not _matches(path.name, _LEFT_BEHIND)]
    paths += folder.glob("additional_chat_templates/*")
    if (folder / "modules.json").is_file():
        # sentence-transformers numbers its modules' folders: 1_Pooling, 2_Dense.
        paths += folder.glob("[0-9]*_*/**/*")
    return {str(path.relative_to(folder)): path for path in paths if path.is_file()}


def _template(folder: Path) -> Any:
    if (file := folder / "chat_template.jinja").is_file():
        return file.read_text(encoding="utf-8-sig")
    files = (folder / name for name in ("chat_template.json", "tokenizer_config.json"))
    return next((read_json(file).get("chat_template") for file in files if file.is_file()), None)


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
