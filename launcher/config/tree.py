"""YAML as a tree whose values keep their text and their line.

PyYAML's own constructor follows YAML 1.1, where `2e-4` is text, `4:00:00` is 14400, `007` is 7 and
a repeated key wins in silence. So only its parser is used, and the schema decides what a value is.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from launcher.errors import InputError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 20
MAX_VALUES = 10_000
"""Counted with every alias expanded."""

COMMAND_LINE = "command line"

# libyaml, which PyYAML's wheels have, also takes a tab after a colon or at the end of a line.
_PARSER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"
_TAGS = ("str", "int", "float", "bool", "null", "seq", "map")
_HINTS = {
    "tab character": "Indent with spaces.",
    "any token": "Indent with spaces, not tabs, and quote text that starts with a sign.",
    "mapping values": "Check the indentation here and above, and quote text that holds ': '.",
    "expected ':'": "A key needs a colon and a space after it.",
    "block": "Check the indentation and the quotes.",
    "alias": "Quote text that starts with *.",
    "escape": "Use single quotes around text with backslashes.",
}


@dataclass(frozen=True)
class Node:
    value: "str | list[Node] | dict[str, Node]"
    place: str
    quoted: bool = False
    file: Path | None = None
    """Of a swept value, the file that gave it. It is laid over the config long after that file."""

    @property
    def _word(self) -> str:
        return self.value.lower() if isinstance(self.value, str) and not self.quoted else "?"

    @property
    def empty(self) -> bool:
        return self._word == ""

    @property
    def null(self) -> bool:
        return self._word in ("", "~", "null")

    @property
    def switch(self) -> bool | None:
        return _SWITCHES.get(self._word)

    @property
    def number(self) -> int | float | None:
        if re.fullmatch(r"[-+]?[0-9]{1,30}", self._word):
            return int(self._word)
        if re.fullmatch(r"[-+]?([0-9]{1,30}(\.[0-9]*)?|\.[0-9]+)(e[-+]?[0-9]+)?", self._word):
            return float(self._word)
        return None

    def plain(self) -> Any:
        """The value where no schema says what it is."""
        if isinstance(self.value, dict):
            return {key: node.plain() for key, node in self.value.items()}
        if isinstance(self.value, list):
            return [node.plain() for node in self.value]
        readings = (self.switch, self.number, self.value)
        return None if self.null else next(value for value in readings if value is not None)

    def flow(self) -> str:
        """YAML on one line that is read as this node."""
        if isinstance(self.value, dict):
            pairs = (f"{_in_quotes(key)}: {node.flow()}" for key, node in self.value.items())
            return "{" + ", ".join(pairs) + "}"
        if isinstance(self.value, list):
            return f"[{', '.join(node.flow() for node in self.value)}]"
        return _in_quotes(self.value) if self.quoted else self.value


def _in_quotes(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def read_text(path: Path) -> str:
    """The text of a settings file."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise InputError(f"{path}: is too large for a config (over {MAX_BYTES // 1024} KiB).")
        return content.decode("utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: is not UTF-8 text. Save the file as UTF-8.") from None


def parse(text: str, source: str, problems: list[str]) -> Node:
    """Raises if the text cannot be read at all; adds to `problems` what leaves it readable."""
    reader = _Reader(source, problems)
    try:
        events = yaml.parse(text, _PARSER)
        starts = (event for event in events if isinstance(event, yaml.NodeEvent))
        documents = [node for start in starts if not (node := reader.node(start, events)).empty]
    except yaml.reader.ReaderError as error:
        place = reader.place(text.encode().count(b"\n", 0, error.position))
        raise InputError(f"{place}: holds a control character. Save it as UTF-8 text.") from None
    except yaml.MarkedYAMLError as error:
        problem = _syntax_problem(error, reader)
        if (pasted := text.find("\xa0")) >= 0:
            place = reader.place(text.count("\n", 0, pasted))
            problem += f" {place} has a no-break space, which YAML does not take for a space."
        raise InputError(problem) from None
    if len(documents) > 1:
        raise InputError(f"{documents[1].place}: a second YAML document starts. Remove the `---`.")
    return documents[0] if documents else Node({}, source)


def _syntax_problem(error: yaml.MarkedYAMLError, reader: "_Reader") -> str:
    # str(error) quotes the line, which may hold a secret.
    what = f"{error.problem} {error.context or ''}".strip()
    if "nesting depth" in what:  # The parser's own limit, which it meets while looking ahead.
        what = _TOO_DEEP
    # A bracket, quote or key that is left open only shows further down.
    left_open = any(word in what for word in ("flow", "simple key", "end of stream"))
    mark = (left_open and error.context_mark) or error.problem_mark
    hint = next((hint for sign, hint in _HINTS.items() if sign in what), "")
    return f"{reader.place(mark.line if mark else 0)}: is not valid YAML: {what}. {hint}".strip()


@dataclass
class _Reader:
    source: str
    problems: list[str]
    anchors: dict[str, tuple[Node, int, int]] = field(default_factory=dict)
    """Each with the number of values in it, and its height."""
    values: int = 0
    deepest: int = 0

    def place(self, line: int) -> str:
        return self.source if self.source == COMMAND_LINE else f"{self.source}:{line + 1}"

    def node(self, event: Any, events: Iterator[Any], depth: int = 0) -> Node:
        place = self.place(event.start_mark.line)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise InputError(f"{place}: no finished anchor has this name. {_HINTS['alias']}")
            node, values, height = self.anchors[event.anchor]
            self._count(values, depth + height, place)
            return node
        if event.tag and event.tag.removeprefix("tag:yaml.org,2002:") not in _TAGS:
            raise InputError(f"{place}: YAML tags are not read. Quote text that starts with !.")

        values_before, deepest_before, self.deepest = self.values, self.deepest, 0
        self._count(1, depth, place)
        if isinstance(event, yaml.ScalarEvent):
            quoted = event.tag.endswith(":str") if event.tag else bool(event.style)
            node = Node(event.value, place, quoted)
        else:
            items = []
            while not isinstance(item := next(events), yaml.CollectionEndEvent):
                items.append(self.node(item, events, depth + 1))
            is_list = isinstance(event, yaml.SequenceStartEvent)
            node = Node(items if is_list else self._mapping(items), place)
        if event.anchor:
            self.anchors[event.anchor] = node, self.values - values_before, self.deepest - depth
        self.deepest = max(self.deepest, deepest_before)
        return node

    def _count(self, values: int, depth: int, place: str) -> None:
        self.values += values
        self.deepest = max(self.deepest, depth)
        if depth > MAX_DEPTH:
            raise InputError(f"{place}: {_TOO_DEEP}.")
        if self.values > MAX_VALUES:
            raise InputError(f"{place}: holds more than {MAX_VALUES:,} values, aliases expanded.")

    def _mapping(self, items: list[Node]) -> dict[str, Node]:
        merged: dict[str, Node] = {}
        own: dict[str, Node] = {}
        for key, node in zip(items[::2], items[1::2], strict=True):
            if not isinstance(key.value, str):
                raise InputError(
                    f"{key.place}: a key must be text. Quote text that starts with {{."
                )
            if key.value == "<<" and not key.quoted:
                for other in node.value if isinstance(node.value, list) else [node]:
                    if not isinstance(other.value, dict):
                        raise InputError(f"{key.place}: `<<` takes a mapping, or a list of them.")
                    merged = other.value | merged
            elif key.value in own:
                first = own[key.value].place
                self.problems.append(
                    f'{key.place}: "{key.value}" is given twice, first at {first}. Keep one.'
                )
            else:
                own[key.value] = replace(node, place=key.place)
        return merged | own
