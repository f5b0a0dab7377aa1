"""What a folder's weight files hold and where, read without torch."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.errors import InputError
from launcher.models import hub

MODEL_FILES = {"safetensors": "model.safetensors", "bin": "pytorch_model.bin"}
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")


@dataclass(frozen=True)
class Entry:
    """A tensor of a safetensors file."""

    dtype: str
    shape: tuple[int, ...]
    offset: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)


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


def read_header(path: Path) -> dict[str, Entry]:
    size = path.stat().st_size
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length) if length < min(size, 10**8) else b"")
        header.pop("__metadata__", None)
        end = max((entry["data_offsets"][1] for entry in header.values()), default=0)
        if 8 + length + end == size:
            return {
                key: Entry(e["dtype"], tuple(e["shape"]), 8 + length + e["data_offsets"][0])
                for key, e in header.items()
            }
    except (ValueError, KeyError, TypeError, AttributeError):
        pass
    raise InputError(f"{path} is cut short or damaged. Copy or download it again.")
