"""What must stay the same for a run to be resumed: all that decides its result."""

from collections.abc import Iterator
from typing import Any

from launcher.artifacts import hub
from launcher.config.schema import Config
from launcher.runs.plan import PinnedFile, Plan

_DECISIVE = {"model", "task", "data", "adapter", "train", "federated"}
_EVALUATIONS = {"train.eval_steps", "train.evals_per_epoch"}
_FREE = {
    # Files count by their content, so they may move.
    "model.name",
    "model.revision",
    "model.hub_name",
    "task.reward_model",
    "data.train",
    "data.eval",
    "data.corpus",
    "data.cache",
    "adapter.init_from",
    "adapter.allow_other_base",
    "model.trust_remote_code",
    "federated.leave_out_non_finite",
    "federated.score_clients_every",
    *_EVALUATIONS,
    "train.checkpoint_steps",
    "train.checkpoints_per_epoch",
    "train.checkpoint_interval",
    "train.keep_checkpoints",
    "task.reward_timeout",
    "train.retries",
    "train.hang_timeout",
}


def changed_settings(before: Config, after: Config) -> list[str]:
    old, new = _settings(before), _settings(after)
    code = [{key: c.plugins[key].digest for key in _code(c)} for c in (before, after)]
    both = code[0].keys() & code[1].keys()
    edited = [
        f"{key}: its source has changed." for key in sorted(both) if code[0][key] != code[1][key]
    ]
    return edited + [
        f"{key}: was {_shown(old.get(key))} and is now {_shown(new.get(key))}."
        for key in dict.fromkeys([*old, *new])
        if old.get(key) != new.get(key) and key not in both
    ]


def changed_content(before: Plan, after: Plan) -> list[str]:
    changes = []
    for key, old, new in (
        ("model.name", before.model, after.model),
        ("adapter.init_from", before.init_from, after.init_from),
        *((key, before.other_models.get(key), new) for key, new in after.other_models.items()),
    ):
        if hub.differ(old, new) if old and new else old or new:
            was, now = (f"{m.name} ({m.fingerprint[:8]})" if m else "unset" for m in (old, new))
            change = f"was {was} and is now {now}" if was != now else "its weights were edited"
            changes.append(f"{key}: {change}.")
    for split in ("train", "eval", "corpus"):
        old_files, new_files = (_files(plan, split) for plan in (before, after))
        for what, part in (
            ("content", "fingerprint"),
            ("slice", "rows"),
            ("weight", "weight"),
            ("columns", "columns"),
        ):
            had, has = ([(f.path, getattr(f, part)) for f in fs] for fs in (old_files, new_files))
            if [value for _, value in had] != [value for _, value in has]:
                odd = [pair for pair in has + had if not (pair in had and pair in has)]
                which = f"the {what} of {odd[0][0]}" if odd else "the order of its files"
                changes.append(f"data.{split}: {which} is not what the run started with.")
                break
    if before.data.template != after.data.template:
        changes.append("data.template: its text is not what the run started with.")
    return changes


def _settings(config: Config) -> dict[str, Any]:
    local = (
        config.federated and config.federated.local_keep_best and config.federated.local_eval_size
    )
    picks_best = config.train.keep_best or local
    free = _FREE - (_EVALUATIONS if picks_best or config.train.early_stopping else set())
    dump = config.model_dump(mode="json", include=_DECISIVE)
    dump["task"] = config.task.dump_without_folders()
    dump["data"]["long_rows"] = config.long_rows
    return {key: value for key, value in _flat(dump) if key not in free} | _code(config)


def _code(config: Config) -> dict[str, str]:
    """A kernel must agree with the module that it stands for, so it decides nothing."""
    return {key: one for key, one in config.references.items() if not key.startswith("engine.")}


def _flat(dump: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for section, fields in dump.items():
        for name, value in (fields or {}).items():
            yield f"{section}.{name}", value


def _files(plan: Plan, split: str) -> list[PinnedFile]:
    return [file for file in plan.data.inputs if file.side == split]


def _shown(value: Any) -> str:
    return "unset" if value is None else str(value)
