"""Writes a draft as commented YAML, in which all text stays text, to a file that must be new."""

import json
import os
import re
import textwrap
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from launcher import atomic
from launcher.config.marks import MARK
from launcher.errors import InputError
from launcher.starter.draft import Draft, Line

_WIDTH = 100
_PLAIN = re.compile(r"(\.{0,2}/|[A-Za-z_])[\w./@+-]*", re.ASCII)
_WORDS = {"true", "false", "yes", "no", "on", "off", "y", "n", "null"}


def render(draft: Draft) -> str:
    """Sections come in the order in which their first lines do."""
    blocks = [list(_comment(draft.heading, "")), *_blocks(draft.lines, 0)]
    if lost := draft.with_fate("lost"):
        said = (f"- {one}" for one in lost)
        blocks.append(["# Lost in the import:", *(x for one in said for x in _comment(one, ""))])
    return "\n\n".join("\n".join(block) for block in blocks if block) + "\n"


def require_free(path: Path) -> None:
    """To fail before any work. Only `write_new` is safe from a race."""
    if os.path.lexists(path):
        raise _taken(path)


def write_new(path: Path, text: str) -> None:
    """The file appears whole, and only where there is nothing yet, not even a dangling link."""
    partial = atomic.partial_path(path)
    try:
        if not os.path.lexists(path.parent):
            path.parent.mkdir(parents=True, exist_ok=True)
        try:
            _create(partial, text)
            os.link(partial, path)
        except FileExistsError:
            raise
        except OSError:  # Not every file system has hard links.
            _create(path, text)
        finally:
            if os.path.lexists(partial):
                partial.unlink()
    except OSError as error:
        require_free(path)
        raise InputError(f"--output: cannot write {path}: {error.strerror}.") from None


def _taken(path: Path) -> InputError:
    return InputError(f"{path}: exists, and is left as it is. Name another file with --output.")


def _create(path: Path, text: str) -> None:
    file = path.open("x", encoding="utf-8")
    try:
        with file:
            file.write(text)
    except OSError:
        path.unlink()
        raise


def _blocks(lines: list[Line], depth: int) -> Iterator[list[str]]:
    sections: dict[str, list[Line]] = {}
    for line in lines:
        sections.setdefault(line.key.split(".")[depth], []).append(line)
    indent, is_open = "  " * depth, False
    for name, own in sections.items():
        inner = [line for line in own if line.key.count(".") > depth]
        block = [text for one in own if one not in inner for text in _line(one, name, indent)]
        if inner:
            # A section with nothing but comments would be an empty one, which is a mistake.
            if all(line.off for line in inner):
                shown = [replace(line, off=False) for line in inner]
                below = [text for part in _blocks(shown, depth + 1) for text in part]
                block += [f"{indent}# {_flow(name)}:"]
                block += [f"{indent}# {text.removeprefix(indent)}" for text in below]
            else:
                block += [f"{indent}{_flow(name)}:"]
                block += [text for part in _blocks(inner, depth + 1) for text in part]
        # Without a gap, the mark of a line that is a comment would count for the next setting.
        is_off = all(line.off for line in own)
        yield [""] * (is_open and not is_off and depth > 0) + block
        is_open = is_off and (is_open or any(line.todo for line in own))


def _line(line: Line, name: str, indent: str) -> Iterator[str]:
    start = f"{indent}{'# ' * line.off}"
    setting = f"{start}{_flow(name)}: {_flow(line.value)}"
    items: list[str] = []
    if isinstance(line.value, list) and len(setting) > _WIDTH:
        setting, items = f"{start}{_flow(name)}:", [f"{start}  - {_flow(x)}" for x in line.value]
    if line.todo:
        yield from _comment(f"{MARK} {line.todo}", indent)
    beside = f"{setting}  # {_printable(line.comment)}"
    if line.comment and len(beside) <= _WIDTH and "\n" not in line.comment:
        setting = beside
    else:
        yield from _comment(line.comment, indent)
    yield from [setting, *items]


def _comment(text: str, indent: str) -> Iterator[str]:
    for paragraph in text.split("\n") if text else ():
        width = _WIDTH - len(indent) - 2
        parts = textwrap.wrap(
            _printable(paragraph), width, break_long_words=False, break_on_hyphens=False
        )
        yield from (f"{indent}# {part}".rstrip() for part in parts or [""])


def _printable(text: str) -> str:
    """YAML ends a line at several other characters too, and refuses control characters."""
    return "".join(c if c.isprintable() else _escape(c) for c in text)


def _escape(char: str) -> str:
    return f"\\u{ord(char):04x}" if ord(char) <= 0xFFFF else f"\\U{ord(char):08x}"


def _flow(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_flow(str(k))}: {_flow(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_flow, value))}]"
    if isinstance(value, str | Path):
        text = str(value)
        is_plain = _PLAIN.fullmatch(text) and text.lower() not in _WORDS
        return text if is_plain else _printable(json.dumps(text, ensure_ascii=False))
    # Other readers of YAML take 1e-05 for text.
    return re.sub(r"^(-?\d+)e", r"\1.0e", json.dumps(value))
