"""The settings in which runs differ."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, Final, Literal

import xxhash

from launcher.experiments.summary import RunSummary

SEED = "train.seed"
_UNSHOWN = {"version", "output", "sweep", "retrain", "trackers", "data.cache"}
"""They say where things go, and every run may have its own."""
_SPLITS: Final = ("train", "eval", "corpus")
_NEVER_SWITCHED = {"model", "task", "data", "adapter", "train", "engine"}


def differing(runs: Sequence[RunSummary]) -> list[dict[str, Any]]:
    """For each run, its value of each dotted key that is not the same in all. None is unset."""
    known = [run for run in runs if run.config]
    settings = [dict(_settings(run)) for run in known]
    contents = [_contents(run) for run in known]
    for key in _differing_keys(contents):
        # One name may stand for a file that was edited between the runs.
        if len({_text(one.get(key)) for one in settings}) == 1:
            for own, content in zip(settings, contents, strict=True):
                own[key] = f"{own.get(key)} ({content.get(key, '?')[:6]})"
    keys = _differing_keys(settings)
    values = iter({key: own.get(key) for key in keys} for own in settings)
    return [next(values) if run.config else {} for run in runs]


def digest(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(_text(value).encode())


def _differing_keys(runs: Sequence[dict[str, Any]]) -> list[str]:
    keys = list(dict.fromkeys(key for run in runs for key in run))
    # A section that only some have, such as `slurm`, is one difference and not twenty.
    sections = {key.partition(".")[0] for key in keys if "." in key} - _NEVER_SWITCHED
    having = {name: [run for run in runs if run.get(name, True)] for name in sections}

    def differs(key: str) -> bool:
        section, dot, _ = key.partition(".")
        values = [run.get(key) for run in (having.get(section, runs) if dot else runs)]
        return any(value != values[0] for value in values)

    return list(filter(differs, keys))


def _settings(run: RunSummary) -> Iterator[tuple[str, Any]]:
    assert run.config
    for section, fields in run.config.model_dump(mode="json", exclude=_UNSHOWN).items():
        if isinstance(fields, list):
            yield section, fields
            continue
        yield section, fields is not None
        if section == "data":
            fields |= {split: _sources(run, split) for split in _SPLITS}
        named = ((f"{section}.{name}", value) for name, value in (fields or {}).items())
        yield from ((key, value) for key, value in named if key not in _UNSHOWN)


def _sources(run: RunSummary, split: Literal["train", "eval", "corpus"]) -> Any:
    """As short as a user would write them. A series' snapshots are named from their run."""
    assert run.config
    found = []
    for source in run.config.data.sources(split):
        fields = source.model_dump(mode="json", exclude_defaults=True)
        fields["path"] = fields["path"].removeprefix(f"{run.run.path}/")
        found.append(fields if len(fields) > 1 else fields["path"])
    return found[0] if len(found) == 1 else found or None


def _contents(run: RunSummary) -> dict[str, str]:
    """Hashes of what the keys name."""
    assert run.config
    found = {key: plugin.digest for key, plugin in run.config.plugins.items()}
    if plan := run.plan:
        found["model.name"] = plan.model.fingerprint
        found["adapter.init_from"] = plan.init_from.fingerprint if plan.init_from else ""
        found["data.template"] = digest(plan.data.template)
        for split in _SPLITS:
            files = [file.fingerprint for file in plan.data.inputs if file.side == split]
            found[f"data.{split}"] = digest(files)
    return found


def _text(value: Any) -> str:
    return json.dumps(value, sort_keys=True, default=str)
