"""What a folder's weight files hold and where, read without torch."""

from pathlib import Path
from typing import Any

from launcher.errors import InputError
from launcher.models import header, hub

MODEL_FILES = {"safetensors": "model.safetensors", "bin": "pytorch_model.bin"}
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")


def read_json(path: Path) -> dict[str, Any]:
    try:
        return hub.settings(path.parent, path.name)
    except ValueError as error:
        raise InputError(str(error)) from None


def weight_files(folder: Path) -> list[Path]:
    """The files that transformers would load."""
    for name in MODEL_FILES.values():
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            return [folder / file for file in sorted(set(read_json(index)["weight_map"].values()))]
    raise InputError(f"{folder} has no weights: neither {' nor '.join(MODEL_FILES.values())}.")


def read_header(path: Path) -> dict[str, header.Entry]:
    try:
        return header.entries(path)
    except ValueError as error:
        raise InputError(str(error)) from None
