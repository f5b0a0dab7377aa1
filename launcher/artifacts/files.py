"""The folder of a model or adapter: what it must hold, and a fingerprint of that."""

import hashlib
import json
import os
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from launcher.artifacts import header
from launcher.errors import BadFileError, did_you_mean

MODEL_FILES = {"safetensors": "model.safetensors", "bin": "pytorch_model.bin"}
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
HASHED_WHOLE = 64 * 1024**2
"""Larger files are sampled for the fingerprint."""

SETTINGS = (
    *("*config*.json", "*.index.json", "*processor*.json", "*.py"),
    *("*token*.json", "vocab*", "merges.txt", "*.model", "*.tiktoken"),
    *("chat_template*", "additional_chat_templates/*"),
    *("modules.json", "[1-9]_*/*"),
    "spk_dict.pt",  # The voices of a model that speaks. transformers does not load it without them.
)


def read_settings(folder: Path, name: str = "config.json") -> dict[str, Any]:
    """One of a model's JSON files."""
    try:
        content = json.loads((folder / name).read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise BadFileError(f"{folder / name} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise BadFileError(f"{folder / name} does not hold a JSON object.")
    return content


def config_name(adapter: bool) -> str:
    return "adapter_config.json" if adapter else "config.json"


def file_names(folder: Path) -> list[str]:
    paths = [*folder.iterdir(), *folder.glob("additional_chat_templates/*")]
    paths += folder.glob("[1-9]_*/*")
    return sorted(str(path.relative_to(folder)) for path in paths if path.is_file())


def matching(names: Iterable[str], patterns: Collection[str]) -> list[str]:
    return [
        name
        for name in names
        if any(fnmatchcase(name, p) and name.count("/") == p.count("/") for p in patterns)
    ]


def require_folder(folder: Path, adapter: bool) -> None:
    if not folder.exists():
        near = did_you_mean(folder.name, (path.name for path in folder.parent.glob("*/")))
        raise ValueError(f"there is no folder {folder}.{near}")
    if not folder.is_dir():
        raise ValueError(f"{folder} is a file. Name the folder with {config_name(adapter)}.")
    inner = [str(path.relative_to(folder)) for path in folder.glob(f"*/{config_name(adapter)}")]
    require_config(str(folder), file_names(folder) + inner, adapter)
    read_settings(folder, config_name(adapter))
    # transformers overlooks a broken one, but the result's is made from it after all training.
    if (folder / "generation_config.json").exists():
        read_settings(folder, "generation_config.json")


def require_config(name: str, names: Collection[str], adapter: bool) -> None:
    wanted = config_name(adapter)
    if wanted in names:
        return
    if not adapter and config_name(True) in names:
        raise ValueError(f"{name} is an adapter, not a model. Name the model it was trained on.")
    inner = matching(sorted(names), [f"*/{wanted}"])
    advice = f" Its subfolder {Path(inner[0]).parent} has one." if inner else ""
    kind = "PEFT adapter" if adapter else "transformers model"
    raise ValueError(f"{name} has no {wanted}, so it is not a {kind}.{advice}")


def weight_names(folder: Path, names: Collection[str], adapter: bool) -> list[str]:
    """The one set of weights that transformers or PEFT would load."""
    formats = ADAPTER_FILES if adapter else tuple(MODEL_FILES.values())
    for single in formats:
        if single in names:
            return [single]
        if f"{single}.index.json" in names:
            shards = read_settings(folder, f"{single}.index.json").get("weight_map")
            if shards and isinstance(shards, dict):
                return sorted(set(map(str, shards.values())))
    raise BadFileError(f"{folder} has no weights: neither {formats[0]} nor {formats[1]}.")


def weight_files(folder: Path) -> list[Path]:
    """The files of a model that transformers would load."""
    return [folder / name for name in weight_names(folder, file_names(folder), adapter=False)]


def whole_weights(folder: Path, adapter: bool) -> list[str]:
    names = weight_names(folder, file_names(folder), adapter)
    for path in (folder / name for name in names):
        if not path.is_file():
            raise ValueError(f"{path} is missing. Copy or download the weights again.")
        with path.open("rb") as file:
            if file.read(23) == b"version https://git-lfs":
                raise ValueError(f"{path} is a Git LFS pointer. Run `git lfs pull` there.")
        if path.suffix == ".safetensors":
            header.entries(path)
    return names


def fingerprint(folder: Path, names: Iterable[str]) -> str:
    """Of content alone. Reading all weights would take minutes, so large files are sampled."""
    digest = hashlib.sha256()
    for name in names:
        path = folder / name
        size = path.stat().st_size
        digest.update(os.fsencode(f"{name} {size}\n"))
        with path.open("rb", buffering=0) as file:
            if size <= HASHED_WHOLE:
                digest.update(hashlib.file_digest(file, "sha256").digest())
                continue
            # Around a tensor's start lies the end of the one before, where new tokens are.
            tensors = header.entries(path) if path.suffix == ".safetensors" else {}
            borders = sorted(entry.offset for entry in tensors.values())
            for offset in [*range(0, size, size // 64), *borders, size]:
                digest.update(os.pread(file.fileno(), 8192, max(offset - 4096, 0)))
    return digest.hexdigest()
