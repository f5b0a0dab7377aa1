"""A checkpoint's list of its files, by which it is checked and deleted. No torch is needed."""

import hashlib
import json
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from launcher import atomic, manifest
from launcher.errors import RunError
from launcher.runs.folder import RunFolder
from launcher.training.leftovers import clear_partials

FORMAT = 1
RECORD = "checkpoint.json"


class CheckpointRecord(BaseModel):
    # A callback's best loss so far may be infinite, which would be written as null.
    model_config = ConfigDict(ser_json_inf_nan="constants")

    format: int = FORMAT
    step: int
    loss_scale: float
    sha256: dict[str, str]
    eval_losses: dict[int, float] | None = None
    """All so far. They decide which step is the result, so they must outlive metrics.jsonl."""
    callback_states: dict[str, dict[str, Any]] = {}
    stopped_by: str | None = None
    """The callback that made this step the last."""


def folder_of(run: RunFolder, step: int) -> Path:
    return run.checkpoints / f"step-{step}"


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def checksums(folder: Path, names: Iterable[str], heartbeat: Callable[[], None]) -> dict[str, str]:
    def checksum(name: str) -> tuple[str, str]:
        digest = sha256(folder / name)
        heartbeat()
        return name, digest

    with ThreadPoolExecutor(4) as pool:
        return dict(pool.map(checksum, sorted(names)))


def checked(
    folder: Path, step: int, required: Iterable[str], heartbeat: Callable[[], None]
) -> CheckpointRecord:
    """Raises ValueError with the damage."""
    record = _read(folder)
    _check(folder, step, record, {*required, *record.sha256}, heartbeat)
    return record


def check_weights(folder: Path, step: int) -> None:
    """The same without the optimizer's state, which is twice as large."""
    record = _read(folder)
    names = {name for name in record.sha256 if "/" not in name and "optimizer" not in name}
    _check(folder, step, record, names, lambda: None)


def _check(
    folder: Path,
    step: int,
    record: CheckpointRecord,
    names: set[str],
    heartbeat: Callable[[], None],
) -> None:
    if record.step != step:
        raise ValueError(f"it holds step {record.step}")
    if missing := [name for name in names if not (folder / name).is_file()]:
        raise ValueError(f"{min(missing)} is missing")
    for name, checksum in checksums(folder, names, heartbeat).items():
        if checksum != record.sha256.get(name):
            raise ValueError(f"{name} does not match its checksum")


def amend(folder: Path, **changes: Any) -> None:
    """Change what the record says besides the checksums."""
    try:
        record = _read(folder)
    except ValueError:  # Whoever needs the checkpoint finds the damage, and reports it.
        return
    if (amended := record.model_copy(update=changes)) != record:
        atomic.write_text(folder / RECORD, amended.model_dump_json())


def steps(run: RunFolder) -> list[int]:
    """Those whose folder has a record. What is left of a deleted checkpoint has none."""
    found = run.checkpoint_steps()
    return sorted({step for step in found if (folder_of(run, step) / RECORD).is_file()})


def delete(folder: Path) -> None:
    """Only the files that it lists, and nothing behind a link."""
    if not folder.is_symlink():
        with suppress(ValueError):
            manifest.remove(folder, _read(folder).sha256)
            manifest.remove(folder, [RECORD])  # Last, so that a kill leaves the rest listed.


def delete_all(run: RunFolder) -> None:
    """What else the folder of checkpoints holds stays, and with it the folder."""
    clear_partials(run.checkpoints)
    for step in steps(run):
        delete(folder_of(run, step))
    with suppress(OSError):
        run.checkpoints.rmdir()


def _read(folder: Path) -> CheckpointRecord:
    if not (folder / RECORD).is_file():
        raise ValueError(f"{RECORD} is missing")
    try:
        stored = json.loads((folder / RECORD).read_bytes())
        if stored["format"] > FORMAT:
            raise RunError(f"{folder} was written by a newer launcher. Resume the run with that.")
        return CheckpointRecord.model_validate(stored)
    except (KeyError, TypeError, ValueError):
        raise ValueError(f"{RECORD} is unreadable") from None
