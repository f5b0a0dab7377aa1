"""Finds the built-in tasks, and gives a `task:` section the class of its task."""

import operator
from collections.abc import Iterator
from functools import reduce
from importlib import import_module
from pkgutil import iter_modules
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BeforeValidator, Field, SerializeAsAny, create_model

from launcher.config.fields import Conflict, Keys, Reference, Section
from launcher.config.task import TaskSpec
from launcher.plugins import is_reference

if TYPE_CHECKING:
    from launcher.config.schema import Config

_PACKAGE, _ENDING = "launcher.tasks", "_spec"
_FOUND: dict[str, type[TaskSpec]] = {
    module.name.removesuffix(_ENDING): import_module(f"{_PACKAGE}.{module.name}").SPEC
    for module in iter_modules(import_module(_PACKAGE).__path__)
    if module.name.endswith(_ENDING)
}
_CUSTOM = next(spec for spec in _FOUND.values() if spec.is_custom)
DEFAULT = next(name for name, spec in _FOUND.items() if spec.is_default)
BUILT_IN = {name: _FOUND[name] for name in [DEFAULT, *_FOUND] if not _FOUND[name].is_custom}

_Name: Any = Literal[tuple(BUILT_IN)]
_Named = create_model("_Named", type=(_Name, ...))


def spec_of(task_type: str) -> type[TaskSpec]:
    return _CUSTOM if is_reference(task_type) else BUILT_IN[task_type]


def _owners(option: str) -> list[str]:
    return [name for name, spec in BUILT_IN.items() if option in spec.model_fields]


def _validated(section: Any) -> Any:
    if not isinstance(section, dict):
        return section
    section = {"type": DEFAULT} | section
    if isinstance(section["type"], str) and is_reference(section["type"]):
        return _CUSTOM.model_validate(section)
    _Named.model_validate(section)
    spec = BUILT_IN[section["type"]]

    def says_nothing(key: str) -> bool:
        """Another task's option at its default, as when `task.type` is overridden."""
        fields = (BUILT_IN[name].model_fields[key] for name in _owners(key))
        defaults = [field.get_default(call_default_factory=True) for field in fields]
        return key not in spec.model_fields and section[key] in defaults

    return spec.model_validate({k: v for k, v in section.items() if not says_nothing(k)})


def _of_all_tasks(option: str) -> tuple[Any, Any]:
    """Its annotation and field. Tasks may give one key different types and meanings."""
    fields = {name: BUILT_IN[name].model_fields[option] for name in _owners(option)}
    meanings: dict[str | None, list[str]] = {}
    for name, field in fields.items():
        meanings.setdefault(field.description, []).append(f"`{name}`")
    description = " ".join(
        f"{', '.join(names)}: {text[0].lower()}{text[1:]}"
        for text, names in meanings.items()
        if text
    )
    default = next(iter(fields.values())).get_default(call_default_factory=True)
    annotation = reduce(operator.or_, (field.rebuild_annotation() for field in fields.values()))
    return annotation, Field(default, description=description)


_OPTIONS: dict[str, Any] = {
    option: _of_all_tasks(option) for spec in BUILT_IN.values() for option in spec.model_fields
}
_OPTIONS["type"] = (
    _Name | Reference,
    Field(DEFAULT, description="A built-in task, or your own as `file.py:Class`."),
)
_AllOptions = create_model(
    "TaskConfig", __base__=Section, __doc__="What the model learns.", **_OPTIONS
)
"""For hints and the reference, and for reading files, since a later one may set the type."""

AnyTask = Annotated[
    SerializeAsAny[TaskSpec],
    BeforeValidator(_validated, json_schema_input_type=_AllOptions),
    Keys(_AllOptions),
]


def conflicts(config: "Config") -> Iterator[Conflict]:
    task = config.task
    for key in () if task.is_custom else task.model_extra or ():
        owners = " and ".join(_owners(key))
        yield (
            (f"task.{key}", "task.type"),
            f"is for {owners}, but task.type is {task.name}. Change one of them.",
        )
    if config.data.train_on_prompt and not task.trains_on_prompts:
        owners = " and ".join(name for name, spec in BUILT_IN.items() if spec.trains_on_prompts)
        yield (
            ("data.train_on_prompt", "task.type"),
            f"is for {owners}, not {task.name}. Leave it out.",
        )
    if config.data.long_rows == "split" and not task.splits_documents:
        yield (
            ("data.long_rows", "task.type"),
            f"split is for rows of plain text, but a row of {task.name} means nothing in pieces. "
            "Use truncate or drop.",
        )
    if config.data.corpus and not task.takes_corpus:
        owners = " and ".join(name for name, spec in BUILT_IN.items() if spec.takes_corpus)
        yield ("data.corpus", "task.type"), f"is for {owners}, not {task.name}. Leave it out."
    for key, advice in task.refused_data_keys.items():
        if getattr(config.data, key):
            yield (f"data.{key}", "task.type"), f"is not used by {task.name}. {advice}"
    yield from task.conflicts(config)
