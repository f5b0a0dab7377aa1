"""Which files make up a run's model: to know that it is whole, and what is not the launcher's."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from launcher.errors import RunError
from launcher.merging.report import read_complete
from launcher.runs.folder import RunFolder


class Stock(BaseModel):
    format: Literal[1] = 1
    sizes: dict[str, int]


def folders(run: RunFolder) -> list[Path]:
    return [path for path in (run.result, run.merged) if path.exists()]


def stock(run: RunFolder) -> Stock | None:
    return run.read("stock", Stock)


def take_stock(run: RunFolder) -> None:
    """Once, before any hook or person has added to the model's folders."""
    if not stock(run):
        files = (path for folder in folders(run) for path in folder.rglob("*") if path.is_file())
        sizes = {str(path.relative_to(run.path)): path.stat().st_size for path in files}
        run.write("stock", Stock(sizes=sizes))


def require_whole(run: RunFolder) -> None:
    known = stock(run)
    if not (known and known.sizes):
        raise RunError(f"{run.path} holds no model, so `current` stays as it is.")
    for name, size in known.sizes.items():
        path = run.path / name
        # People edit a model's card and settings, but not its weights.
        weights = path.suffix in (".safetensors", ".bin")
        if not path.exists() or (weights and path.stat().st_size != size):
            raise RunError(f"{path} is missing or cut short, so `current` stays as it is.")
    merging = run.config().merges and run.record("promote").state != "completed"
    if merging and not read_complete(run.merged):
        raise RunError(f"{run.merged} is not a finished merge, so `current` stays as it is.")
