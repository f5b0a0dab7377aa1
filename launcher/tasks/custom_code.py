"""Imports a user's `CustomTask`, and gives it its options."""

import inspect
import json
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass

from pydantic import ValidationError

from launcher.config.schema import Config
from launcher.errors import InputError, did_you_mean
from launcher.extend import CustomTask
from launcher.plugins import Plugin

KEY = "task.type"
_OUR_METRICS = ("loss", "step", "exact_match")
_known: dict[str, "UserTask"] = {}


@dataclass(frozen=True)
class UserTask:
    task: CustomTask
    plugin: Plugin

    @classmethod
    def of(cls, config: Config) -> "UserTask":
        """Kept, since it is asked for with every row."""
        plugin, options = config.plugins[KEY], config.task.model_extra or {}
        key = json.dumps([config.task.type, options], default=str)
        if key not in _known or _known[key].plugin != plugin:
            with redirect_stdout(sys.stderr):
                kind = _task_class(plugin)
            _known[key] = cls(_configured(kind, options, plugin), plugin)
        return _known[key]

    @property
    def metrics(self) -> dict[str, bool]:
        """For each, whether higher is better."""
        return {name: better == "higher" for name, better in self.task.metrics.items()}


def _task_class(plugin: Plugin) -> type[CustomTask]:
    kind = plugin.load(KEY)
    if not (isinstance(kind, type) and issubclass(kind, CustomTask)):
        problem = "must be a subclass of launcher.extend.CustomTask."
    elif inspect.isabstract(kind):
        problem = f"must define {' and '.join(sorted(kind.__abstractmethods__))}."
    elif "type" in kind.model_fields:
        problem = "cannot have an option named type, which is the key that names the task."
    elif not isinstance(metrics := getattr(kind, "metrics", None), dict) or not all(
        isinstance(name, str) and better in ("higher", "lower") for name, better in metrics.items()
    ):
        problem = 'must say which way each metric is better: metrics = {"accuracy": "higher"}.'
    elif taken := [name for name in metrics if name in _OUR_METRICS]:
        problem = f'cannot have a metric named "{taken[0]}", which is the launcher\'s own.'
    else:
        return kind
    raise InputError(plugin.says(KEY, problem))


def _configured(kind: type[CustomTask], options: dict[str, object], plugin: Plugin) -> CustomTask:
    known = ", ".join(kind.model_fields) or "none"
    problems = []
    try:
        with plugin.running(KEY):
            return kind.model_validate(options)
    except ValidationError as failure:
        for error in failure.errors():
            key = ".".join(["task", *map(str, error["loc"])])
            if error["type"] == "extra_forbidden":
                near = did_you_mean(str(error["loc"][-1]), kind.model_fields)
                problem = f"is not an option of {plugin.name}.{near or f' Its options: {known}.'}"
            elif error["type"] == "missing":
                problem = f"is required by {plugin.name}."
            else:
                said = error["msg"].removeprefix("Value error, ").replace("Input should", "must")
                problem = f"{said.removesuffix('.')}."
            problems.append(f"{key}: {problem}")
    raise InputError(*problems)
