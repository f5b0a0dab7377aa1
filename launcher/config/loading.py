"""A YAML file and overrides become a typed config, or all of their problems at once."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import ErrorDetails

from launcher import plugins
from launcher.config import axes, hints, rules, variables
from launcher.config.data import DataConfig
from launcher.config.fields import Conflict, LocalPath, Location, Section
from launcher.config.layers import ConfigSource, Layers, Override, nested, shown, within
from launcher.config.locations import locate, map_locations
from launcher.config.schema import Config
from launcher.config.series import RetrainConfig
from launcher.config.shapes import Shape
from launcher.config.side_jobs import side_job
from launcher.config.slurm import Resources, SlurmConfig
from launcher.config.sweep import SweepConfig, advice_for_list
from launcher.config.tree import Node
from launcher.errors import InputError

Root = TypeVar("Root", bound=BaseModel)

_MUST_BE = {
    "model_type": "a section with `key: value` lines indented below it",
    "dict_type": "a mapping, such as {name: value}",
    "list_type": "a list, such as [first, second]",
    "string_type": "text",
    "path_type": "a path",
    "int_type": "a whole number",
    "int_parsing": "a whole number",
    "int_from_float": "a whole number",
    "float_type": "a number",
    "float_parsing": "a number, such as 0.5 or 2e-4",
    "bool_type": "true or false",
    "bool_parsing": "true or false",
}
_ABBREVIATIONS = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_MESSENGERS = ("notify", "webhook", "webhook_format")


@dataclass(frozen=True)
class Loaded:
    config: Config
    place: Callable[[str], str]
    """Where a dotted key was written, such as `run.yaml:7`."""
    given: frozenset[str] = frozenset()
    """The dotted keys that were written."""
    kept: dict[str, Any] | None = None
    """If an earlier release began the run: the other keys that have its defaults, not today's."""


def load(
    source: ConfigSource, overrides: Sequence[Override] = (), stored: Config | None = None
) -> Loaded:
    """If the source is a run's copy of its config, `stored` holds the plugins that go with it."""
    layers = Layers.read(source, overrides)
    if _has_sweep(layers):
        raise InputError(
            f"{layers.origin('sweep').place}: sweep: makes many runs, and this command takes one. "
            "`submit` runs the sweep. Then put the winner's values in place of this section, or "
            "give sweep=null to do without it."
        )
    layers.values.pop("sweep", None)
    variables.trace(layers)
    config = _build(Config, layers.values, layers, rules.conflicts)
    kept = {stored.references[key]: one for key, one in stored.plugins.items()} if stored else {}
    pinned, problems = {}, []
    for key, reference in config.references.items():
        try:
            is_kept = reference in kept and layers.origin(key).file
            pinned[key] = kept[reference] if is_kept else plugins.pin(reference)
        except plugins.NotInstalled as error:
            if not (config.slurm and config.slurm.python):  # Otherwise load_run looks for it there.
                problems.append(f"{layers.origin(key).place}: {key}: {error}")
        except ValueError as error:
            problems.append(f"{layers.origin(key).place}: {key}: {error}")
    problems += [f"{layers.origin(k).place}: {k}: {why}" for k, why in plugins.clashes(pinned)]
    if problems:
        raise InputError(*problems)
    config = config.with_plugins(pinned)
    return Loaded(config, lambda key: layers.origin(key).place, frozenset(layers.origins))


@dataclass(frozen=True)
class Swept:
    """A config's `sweep:` section."""

    settings: SweepConfig
    points: list[axes.Point]
    place: Callable[[str], str]


class _SweepOnly(Section):
    model_config = ConfigDict(defer_build=True)

    sweep: SweepConfig


def load_sweep(source: ConfigSource, overrides: Sequence[Override] = ()) -> Swept | None:
    """None if the config is of one run."""
    layers = Layers.read(source, overrides)
    if not _has_sweep(layers):
        return None
    settings = _build(_SweepOnly, {"sweep": layers.values["sweep"]}, layers, lambda _: ()).sweep
    return Swept(settings, axes.points(layers, settings), lambda key: layers.origin(key).place)


def overrides_of(point: axes.Point) -> list[Override]:
    """What makes a sweep's config that of this trial, but for its folder."""
    values = (nested(key.split("."), node) for key, node in point.values.items())
    return [nested(["sweep"], Node("null", "sweep")), *values]


def _has_sweep(layers: Layers) -> bool:
    return layers.values.get("sweep") not in (None, False)


class _Site(Section):
    class SiteMerge(Section):
        slurm: Resources | None = None

    slurm: SlurmConfig | None = None
    merge: SiteMerge = SiteMerge()


def load_resources(source: ConfigSource) -> Resources:
    """A merge job's resources, from a site's config or a whole run's."""
    layers = Layers.read(source, ())
    variables.trace(layers)
    merge = layers.values.get("merge")
    own = merge.get("slurm") if isinstance(merge, dict) else None
    site = _build(
        _Site,
        {"slurm": layers.values.get("slurm"), "merge": {"slurm": own}},
        layers,
        lambda site: rules.job_conflicts(site.slurm, site.merge.slurm),
    )
    if not (site.slurm or site.merge.slurm):
        place = layers.origin("").place
        raise InputError(f"{place}: has no `slurm:` section to queue the merge with.")
    return side_job(site.slurm, site.merge.slurm)


class _DataOnly(Section):
    model_config = ConfigDict(defer_build=True)

    data: DataConfig


def load_data(source: ConfigSource, overrides: Sequence[Override]) -> DataConfig:
    """The `data` section alone. No plugin is read."""
    layers = Layers.read(source, overrides)
    values = {key: value for key, value in layers.values.items() if key == "data"}
    return _build(_DataOnly, values, layers, lambda _: ()).data


class _Messengers(Section):
    output: LocalPath | None = None
    retrain: RetrainConfig = RetrainConfig()


def load_messengers(path: Path, overrides: Sequence[str]) -> tuple[Path | None, RetrainConfig]:
    """The series, and whom to tell of it, from a config whose other keys may be wrong."""
    layers = Layers.read(path, overrides)
    section = variables.mapping_at(layers.values, "retrain")

    def built(values: dict[str, Any]) -> _Messengers | None:
        layers.problems.clear()
        with suppress(InputError):
            return _build(_Messengers, values, layers, lambda _: ())
        return None

    given = {key: section[key] for key in _MESSENGERS if key in section}
    usable = {key: value for key, value in given.items() if built({"retrain": {key: value}})}
    found = built({"retrain": usable, "output": layers.values.get("output")})
    found = found or built({"retrain": usable}) or _Messengers()
    return found.output, found.retrain


def _build(
    root: type[Root],
    values: dict[str, Any],
    layers: Layers,
    conflicts: Callable[[Root], Iterable[Conflict]],
) -> Root:
    # Keys that are missing because they were misspelt, or that have a problem already.
    excused = layers.uncertain - layers.origins.keys()

    def report(keys: Sequence[str], problem: str) -> None:
        if not any(within(key, known) for key in keys for known in excused):
            where = f"{layers.origin(keys[0]).place}: {keys[0]}".removesuffix(": ")
            layers.problems.append(f"{where}: {problem}")

    def absolute(key: str, text: str, kind: Location) -> str:
        try:
            return locate(text, kind, layers.origin(key).folder)
        except ValueError as error:
            report([key], str(error))
            return text

    config = None
    try:
        config = root.model_validate(values)
    except ValidationError as failure:
        errors = [(_written_path(error, values), error) for error in failure.errors()]
        # A union fails once for each of its types, and the deepest failure says the most.
        errors.sort(key=lambda pair: (-len(pair[0]), pair[1]["type"].endswith("_type")))
        for path, error in errors:
            key = ".".join(map(str, path))
            if not any(within(known, key) for known in excused):
                report([key], _explain(error, key))
            excused.add(key)
        # What is left may still be enough to find conflicts.
        with suppress(ValidationError):
            config = root.model_validate(_without(values, excused))
    if config:
        config = map_locations(config, absolute, Shape.of(root))
        for keys, problem in conflicts(config):
            report(keys, problem)
    if layers.problems or not config:
        raise InputError(*sorted(dict.fromkeys(layers.problems), key=_file_and_line))
    return config


def _written_path(error: ErrorDetails, values: Any) -> list[str | int]:
    """The error's location without the steps that pydantic adds for unions and validators."""
    path = []
    for step in error["loc"]:
        is_index = isinstance(values, list) and isinstance(step, int)
        if is_index or (isinstance(values, dict) and step in values):
            path.append(step)
            values = values[step]
    return [*path, error["loc"][-1]] if error["type"] == "missing" else path


def _explain(error: ErrorDetails, key: str) -> str:
    kind, given = error["type"], error["input"]
    if kind == "missing":
        inner = {"model": " with its `name`", "data": " with its `train`"}.get(key, "")
        return f"is required{inner}."
    if kind in _MUST_BE:
        problem = f"must be {_MUST_BE[kind]}"
    else:
        problem = error["msg"].removeprefix("Value error, ").replace("Input should", "must")
    if kind == "string_type" and isinstance(given, dict | list):
        problem += ". Quote text that starts with a bracket or holds ': '"
    if isinstance(given, list) and kind != "list_type" and (advice := advice_for_list(key)):
        return f"{problem.removesuffix('.')}.{advice}"
    if {"env", "env_from"} & set(key.split(".")) or isinstance(given, dict | list):
        return problem if problem.endswith((".", "?")) else f"{problem}."
    if problem.endswith((".", "?")):
        return problem
    if given is None:
        return f"{problem}, but has no value."
    near = ""
    if kind == "literal_error":
        word = _ABBREVIATIONS.get(str(given).lower(), str(given))
        near = hints.for_spelling(word, re.findall(r"'([^']+)'", error["ctx"]["expected"]))
    return f'{problem}, not "{shown(given)}".{near}'


def _without(values: dict[str, Any], keys: set[str], prefix: str = "") -> dict[str, Any]:
    return {
        name: _without(value, keys, f"{prefix}{name}.") if isinstance(value, dict) else value
        for name, value in values.items()
        if prefix + name not in keys
    }


def _file_and_line(problem: str) -> tuple[str, int]:
    file, _, line = problem.partition(": ")[0].partition(":")
    return file, int(line) if line.isdigit() else 0
