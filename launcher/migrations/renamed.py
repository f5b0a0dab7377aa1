"""Records whose fields have been renamed.

Most of these fields have defaults, so without this their stored values would be lost in silence.
Anything that is not a record of an earlier format comes back as it is, to be validated.
"""

from typing import Any

_PLAN = {"size.lean": "fused_mlps"}
_HISTORY = {
    "runs.inputs.judging": "evaluation",
    "runs.in_vain": "without_progress",
    "runs.told": "notified",
    "runs.failures.told": "notified",
}


def plan(stored: Any) -> Any:
    """A run's plan.json."""
    return _migrated(stored, _PLAN, to_format=2)


def history(stored: Any) -> Any:
    """A series' series.json, or a run's copy of its entry there."""
    return _migrated(stored, _HISTORY, to_format=2)


def _migrated(stored: Any, names: dict[str, str], to_format: int) -> Any:
    if not (isinstance(stored, dict) and stored.get("format") in range(1, to_format)):
        return stored
    for path, new in names.items():
        stored = _renamed(stored, path, new)
    return stored | {"format": to_format}


def _renamed(value: Any, path: str, new: str) -> Any:
    """A path that meets a list goes on in each of its items."""
    if isinstance(value, list):
        return [_renamed(item, path, new) for item in value]
    key, _, rest = path.partition(".")
    if not (isinstance(value, dict) and key in value):
        return value
    if rest:
        return value | {key: _renamed(value[key], rest, new)}
    return {new if name == key else name: item for name, item in value.items()}
