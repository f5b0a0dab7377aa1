"""The checksums that training records of a checkpoint's, a round's and a client's adapter."""

import hashlib
import json
from pathlib import Path

from launcher.runs.rounds import CLIENT_RECORD, ROUND_RECORD, ClientRecord, RoundRecord, read

WEIGHTS = "adapter_model.safetensors"
CHECKPOINT_RECORD = "checkpoint.json"


def of_checkpoint(folder: Path) -> dict[str, str]:
    """By file. Empty if the folder has no record that can be read."""
    try:
        return dict(json.loads((folder / CHECKPOINT_RECORD).read_bytes())["sha256"])
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def agree(folder: Path, weights: Path | None = None) -> bool | None:
    """Whether the folder's weights, or these, are those recorded for it. None without a record."""
    weights = weights or folder / WEIGHTS
    client = read(folder / CLIENT_RECORD, ClientRecord)
    if recorded := client.sha256 if client else of_checkpoint(folder).get(WEIGHTS):
        return _sha256(weights) == recorded
    if folder.name == "adapter" and (own := read(folder.parent / ROUND_RECORD, RoundRecord)):
        return (
            hashlib.sha256(f"{own.parent} {_sha256(weights)}".encode()).hexdigest() == own.lineage
        )
    return None


def _sha256(path: Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
