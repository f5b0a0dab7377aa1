"""Writes the docs' reference of keys and the JSON schema: `python -m launcher.config.reference`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, TypeAdapter
from pydantic.fields import FieldInfo

from launcher.config.fields import parse_duration, parse_size
from launcher.config.schema import Config
from launcher.config.shapes import Shape

_START = "<!-- From here on, written by `python -m launcher.config.reference`. -->\n"
_WORDS = {int: "integer", float: "number", bool: "true, false", list: "list", dict: "mapping"}


def files(docs: Path) -> dict[Path, str]:
    """What each generated file should hold."""
    page = docs / "config.md"
    by_hand = page.read_text(encoding="utf-8").partition(_START)[0]
    return {
        page: by_hand + _START + "\n".join(_tables(Config, "", [])) + "\n",
        docs / "config.schema.json": json.dumps(json_schema(), indent=2) + "\n",
    }


def json_schema() -> dict[str, Any]:
    """For one file, which may leave required keys to another and use the short forms."""
    schema = Config.model_json_schema()
    for section in [schema, *schema["$defs"].values()]:
        section.pop("required", None)
        for key in section.get("properties", {}).values():
            # A duration's default is held in seconds, and a file's bare number is minutes.
            key.pop("default", None)
            key.pop("title", None)
    schema["$defs"]["TaskConfig"].pop("additionalProperties")  # A user's task has its own keys.
    schema["properties"]["merge"]["anyOf"].append({"type": "boolean"})
    schema["properties"]["extends"] = {
        "description": "A file, or a list of files, whose settings this one starts from.",
        "type": ["string", "array"],
    }
    for key, meaning in {
        "site": "Values that a site file asks for, such as `image`.",
        "asks": "In a site file: keys that its user must give, each with a hint.",
    }.items():
        texts = {"type": "object", "additionalProperties": {"type": "string"}}
        schema["properties"][key] = {"description": meaning, **texts}
    return schema


def _tables(section: type[BaseModel], key: str, seen: list[type[BaseModel]]) -> Iterator[str]:
    seen.append(section)
    yield f"\n### `{key}`\n\n{_line(section.__doc__)}\n" if key else "\n### Top level\n"
    yield "| Key | Type | Default | Meaning |\n|---|---|---|---|"
    below, inherited = [], []
    for name, field in section.model_fields.items():
        if any(name in other.model_fields and section in other.__bases__ for other in seen):
            inherited.append(f"`{name}`")
            continue
        shape = Shape.of(field.annotation, *field.metadata)
        meaning = _line(field.description or (shape.section.__doc__ if shape.section else None))
        yield f"| `{name}` | {_type(shape)} | {_default(field, shape)} | {meaning} |"
        if shape.section:
            below.append((shape.section, f"{key}.{name}".lstrip(".")))
    if inherited:
        yield f"| {', '.join(inherited)} | | | As under `slurm`. |"
    for inner, inner_key in below:
        if inner not in seen:
            yield from _tables(inner, inner_key, seen)


def _line(text: str | None) -> str:
    return " ".join((text or "").split()).replace("|", "\\|")


def _type(shape: Shape) -> str:
    parsers = {getattr(one, "func", None) for one in shape.alternatives}
    if parsers & {parse_duration, parse_size}:
        return "duration" if parse_duration in parsers else "size"
    words = [f"`{choice}`" for choice in shape.choices]
    if shape.location:
        words.append(shape.location.name.lower().replace("_", " "))
    elif str in shape.alternatives:
        words.append("text")
    if not shape.choices:
        words += [word for kind, word in _WORDS.items() if shape.takes(kind)]
    return ", ".join(words + ["section"] * bool(shape.section))


def _default(field: FieldInfo, shape: Shape) -> str:
    if field.is_required():
        return "required"
    default = field.get_default(call_default_factory=True)
    if shape.section or default in (None, [], {}):
        return ""
    annotation: Any = Annotated[field.annotation, None, *field.metadata]
    written = TypeAdapter(annotation).dump_python(default, mode="json")
    return "`" + json.dumps(written).strip('"') + "`"


if __name__ == "__main__":
    for path, text in files(Path("docs")).items():
        path.write_text(text, encoding="utf-8")
