"""What must stay the same for a run to be continued: all that decides its result."""

from collections.abc import Iterator
from typing import Any

from launcher.config.schema import Config
from launcher.runs.plan import Plan

_DECISIVE: dict[str, Any] = {
    "model": {"dtype", "quantize", "new_tokens"},
    "task": True,
    "data": True,
    "adapter": True,
    "train": True,
}
_FREE = {
    # Files count by their content, so they may move.
    "data.train",
    "data.eval",
    "data.cache",
    "adapter.init_from",
    "train.eval_steps",
    "train.checkpoint_steps",
    "train.checkpoint_interval",
    "train.keep_checkpoints",
    "train.retries",
    "train.hang_timeout",
}


def changed_settings(before: Config, after: Config) -> list[str]:
    old, new = _settings(before), _settings(after)
    return [
        f"{key}: was {_shown(old.get(key))} and is now {_shown(new.get(key))}."
        for key in dict.fromkeys([*old, *new])
        if old.get(key) != new.get(key)
    ]


def changed_content(before: Plan, after: Plan) -> list[str]:
    changes = []
    for key, old, new in (
        ("model.name", before.model, after.model),
        ("adapter.init_from", before.init_from, after.init_from),
    ):
        if (old and old.fingerprint) != (new and new.fingerprint):
            was, now = (f"{m.name} ({m.fingerprint[:8]})" if m else "unset" for m in (old, new))
            changes.append(f"{key}: was {was} and is now {now}.")
    for split in ("train", "eval"):
        old_files, new_files = (_files(plan, split) for plan in (before, after))
        if list(old_files.values()) != list(new_files.values()):
            names = [n for n in old_files | new_files if old_files.get(n) != new_files.get(n)]
            what = f"the content of {', '.join(names[:3])}" if names else "the order of its files"
            changes.append(f"data.{split}: {what} is not what the run started with.")
    return changes


def _settings(config: Config) -> dict[str, Any]:
    free = _FREE - ({"train.eval_steps"} if config.train.keep_best else set())
    dump = config.model_dump(mode="json", include=_DECISIVE)
    return {key: value for key, value in _flat(dump) if key not in free}


def _flat(dump: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for section, fields in dump.items():
        for name, value in fields.items():
            yield f"{section}.{name}", value


def _files(plan: Plan, split: str) -> dict[str, str]:
    named = ((key.partition(":"), digest) for key, digest in plan.data.fingerprints.items())
    return {name: digest for (kind, _, name), digest in named if kind == split}


def _shown(value: Any) -> str:
    return "unset" if value is None else str(value)
