"""What the schema's annotations allow at one key."""

from collections.abc import Iterator
from dataclasses import dataclass
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel

from launcher.config.fields import Keys, Location


def _alternatives(annotation: Any) -> Iterator[Any]:
    if get_origin(annotation) in (Annotated, Union, UnionType):
        for part in get_args(annotation):
            yield from _alternatives(part)
    else:
        yield annotation


@dataclass(frozen=True)
class Shape:
    alternatives: tuple[Any, ...]
    """The types of a union, with whatever `Annotated` adds to them."""

    @classmethod
    def of(cls, *annotations: Any) -> "Shape":
        return cls(tuple(one for annotation in annotations for one in _alternatives(annotation)))

    def takes(self, *kinds: Any) -> bool:
        types = [get_origin(one) or one for one in self.alternatives]
        types += map(type, self.choices)
        return any(one is kind for one in types for kind in kinds)

    def _arguments(self, *origins: Any) -> list[tuple[Any, ...]]:
        return [get_args(one) for one in self.alternatives if get_origin(one) in origins]

    @property
    def choices(self) -> list[Any]:
        return [choice for choices in self._arguments(Literal) for choice in choices]

    @property
    def items(self) -> "Shape":
        return Shape.of(*(arguments[0] for arguments in self._arguments(list, tuple)))

    @property
    def section(self) -> type[BaseModel] | None:
        """The class of a mapping here. A list of sections may be written as its only item."""
        if marked := [one.section for one in self.alternatives if isinstance(one, Keys)]:
            return marked[0]
        classes = (
            one for one in self.alternatives + self.items.alternatives if isinstance(one, type)
        )
        return next((one for one in classes if issubclass(one, BaseModel)), None)

    @property
    def holds_more(self) -> bool:
        return bool(self.section) or self.takes(list, dict)

    @property
    def location(self) -> Location | None:
        marks = self.alternatives + self.items.alternatives
        return next((mark for mark in marks if isinstance(mark, Location)), None)

    def child(self, key: str) -> "Shape | None":
        """None if a section has no such key."""
        if not self.section:
            return Shape.of(*(arguments[1] for arguments in self._arguments(dict)))
        if field := self.section.model_fields.get(key):
            return Shape.of(field.annotation, *field.metadata)
        return Shape.of(Any) if self.section.model_config.get("extra") == "allow" else None

    def dotted_keys(self) -> Iterator[str]:
        """Every dotted key below."""
        for name in self.section.model_fields if self.section else ():
            yield name
            if child := self.child(name):
                yield from (f"{name}.{key}" for key in child.dotted_keys())
