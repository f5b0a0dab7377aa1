"""The rows that a run's mine stage has written, which it trains on in the place of its own."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from launcher import manifest
from launcher.config.data import Source
from launcher.config.schema import Config
from launcher.errors import InputError
from launcher.runs.folder import RunFolder
from launcher.runs.plan import PinnedData, PinnedFile, Plan

RECORD, KIND = "mining", "mined"


class Mining(BaseModel):
    format: Literal[1] = 1
    fingerprint: str
    """Of what it was made from."""
    files: list[PinnedFile]
    summary: str
    tokens: str | None = None
    """The name of their entry in the token cache, once that is known."""


def is_folder(run: RunFolder) -> bool:
    """A folder of that name may be the user's own."""
    written = manifest.read(run.mined)
    return bool(written and written.kind == KIND)


def read(run: RunFolder) -> Mining | None:
    """If its files are as they were written."""
    record, written = run.read(RECORD, Mining), manifest.read(run.mined)
    if not (record and written and written.about.get("fingerprint") == record.fingerprint):
        return None
    return record if manifest.holds(run.mined, written) else None


def tokens(run: RunFolder, config: Config, plan: Plan) -> Path:
    """The entry of the cache that training reads."""
    record = run.read(RECORD, Mining) if config.task.mining else None
    return plan.data.cache.with_name(record.tokens) if record and record.tokens else plan.data.cache


def without_mining(config: Config) -> Config:
    if not config.task.mining:
        return config
    task = config.task.model_copy(update={"mine": None})
    data = config.data.model_copy(update={} if task.searches_corpus else {"corpus": None})
    return config.model_copy(update={"task": task, "data": data})


def applied(run: RunFolder, config: Config, data: PinnedData) -> tuple[Config, PinnedData]:
    """Both as if the mined rows had been given. The transform and the split are in those."""
    if not (record := read(run)):
        raise InputError(
            f"{run.mined} was deleted or changed, and the run is scored on its rows. Restore it, "
            "or give rows with negatives in data.eval."
        )
    files = [one.model_copy(update={"path": run.mined / one.path.name}) for one in record.files]
    train, held_out = (
        [Source(path=str(one.path), weight=one.weight) for one in files if one.side == side]
        for side in ("train", "eval")
    )
    settings: dict[str, object]
    settings = {"train": train, "eval": held_out or None, "columns": {}, "ignore_columns": []}
    settings |= dict.fromkeys(["eval_size", "max_rows", "transform"])
    config = without_mining(config)
    config = config.model_copy(update={"data": config.data.model_copy(update=settings)})
    corpus = data.corpus if held_out and config.task.searches_corpus else []
    return config, data.model_copy(update={"files": files, "corpus": corpus})


def for_scoring(run: RunFolder, config: Config, data: PinnedData) -> tuple[Config, PinnedData]:
    """With the held-out rows as training scored them."""
    if config.task.mining and (config.task.mining.teacher or config.task.reranks):
        return applied(run, config, data)
    return without_mining(config), data
