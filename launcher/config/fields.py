"""The kinds of value that several sections of the config share."""

import re
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, PlainSerializer


class Section(BaseModel):
    """A mapping of the config. A field's docstring is its description in the reference."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False
    )


class Location(Enum):
    """Marks the fields that the loader makes absolute, against the file that names them."""

    PATH = "always a path"
    PATH_OR_NAME = "a path if it exists or is written as one, else a name (of a hub repository)"
    CODE = "file.py:name, whose file is a path, or package.module:name"


@dataclass(frozen=True)
class Keys:
    """Marks a section whose class depends on its values, with a class that has all their keys."""

    section: type[Section]


LocalPath = Annotated[Path, Location.PATH]
PathOrName = Annotated[str, Location.PATH_OR_NAME]
Reference = Annotated[str, Location.CODE]

Conflict = tuple[tuple[str, ...], str]
"""Keys whose values do not go together, and what is wrong with the first."""

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def parse_duration(value: Any) -> int:
    """Seconds, from `90s`, `10m`, `1h30m` or one of Slurm's forms; a bare number is minutes."""
    text = str(value).strip().lower()
    if re.fullmatch(r"(\d+(\.\d+)?\s*[smhd]\s*)+", text):
        parts = re.findall(r"([\d.]+)\s*([smhd])", text)
        seconds = round(sum(float(number) * _SECONDS[unit] for number, unit in parts))
    elif match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text):
        days, clock = match[1], [int(part) for part in match[2].split(":")]
        units = (3600, 60, 1) if days or len(clock) == 3 else (60, 1)
        seconds = int(days or 0) * 86400 + sum(n * u for n, u in zip(clock, units, strict=False))
    else:
        raise ValueError("must be a duration such as 4:00:00, 1-12:00:00, 90s, 10m or 4h")
    if seconds <= 0:
        raise ValueError("must be longer than zero")
    return seconds


def format_duration(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{second:02}"


def parse_size(value: Any) -> int:
    """Bytes, from `64G`, `64GB` or `64GiB`, which all count in powers of 1024 as Slurm does."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(?:i?b)?|b)", str(value).strip().lower())
    if not match:
        raise ValueError("must be a size with its unit, such as 500M or 64G")
    return round(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))


def _exact_size(size: int) -> str:
    power = next(p for p in (4, 3, 2, 1, 0) if size % 1024**p == 0)
    return f"{size // 1024**power}{'BKMGT'[power]}"


def format_size(size: float) -> str:
    """A size for people to read."""
    power = next((p for p in (4, 3, 2) if size >= 1024**p), 1)
    return f"{size / 1024**power:.1f} {'BKMGT'[power]}iB"


Duration = Annotated[
    int,
    BeforeValidator(parse_duration, json_schema_input_type=str | int),
    PlainSerializer(format_duration),
]
Size = Annotated[
    int, BeforeValidator(parse_size, json_schema_input_type=str), PlainSerializer(_exact_size)
]


def _compiles(pattern: str | None) -> str | None:
    try:
        re.compile(pattern or "")
    except re.error as error:
        raise ValueError(f"is not a regular expression: {error}.") from None
    return pattern


Pattern = Annotated[str | None, AfterValidator(_compiles)]


def switched(value: Any) -> Any:
    """`true` for a section stands for its defaults, and `false` for leaving it out."""
    return ({} if value else None) if isinstance(value, bool) else value
