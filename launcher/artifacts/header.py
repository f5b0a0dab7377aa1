"""The header of a safetensors file, read without torch."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

from launcher.errors import BadFileError


@dataclass(frozen=True)
class TensorEntry:
    """A tensor of a safetensors file."""

    dtype: str
    shape: tuple[int, ...]
    offset: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def entries(path: Path) -> dict[str, TensorEntry]:
    """Raises BadFileError unless the file is as long as its header says."""
    size = path.stat().st_size
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length) if length < min(size, 10**8) else b"")
        header.pop("__metadata__", None)
        end = max((entry["data_offsets"][1] for entry in header.values()), default=0)
        if 8 + length + end == size:
            return {
                key: TensorEntry(e["dtype"], tuple(e["shape"]), 8 + length + e["data_offsets"][0])
                for key, e in header.items()
            }
    except (ValueError, KeyError, TypeError, AttributeError):
        pass
    raise BadFileError(f"{path} is cut short or damaged. Copy or download it again.")
