"""Another trainer's settings, read with their types, and what became of each."""

import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import yaml

from launcher import secrets
from launcher.config import tree
from launcher.errors import InputError
from launcher.starter.draft import Fate

Reasons = Mapping[str, str]
"""For each reason, the keys that it holds for, with blanks between them. `*` is any text."""

_UNKNOWN = "The importer does not know this key."


@dataclass
class PeerConfig:
    """One mapping of a file. An empty value counts as left out, as it does for the peers."""

    values: dict[str, Any]
    place: str
    prefix: str = ""
    places: dict[str, str] = field(default_factory=dict)
    _fates: dict[str, Fate] = field(default_factory=dict)
    _inner: list[tuple[str, "PeerConfig"]] = field(default_factory=list)

    @classmethod
    def read(cls, file: Path) -> "PeerConfig":
        text = tree.read_text(file)
        root = tree.parse(text, str(file), [])  # It bounds the size, and explains bad syntax.
        try:
            # The values are those that the peers read. Of two equal keys, the last one counts.
            values = yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        except (yaml.YAMLError, ValueError):
            values = None
        if not (isinstance(root.value, dict) and isinstance(values, dict)):
            raise InputError(f"{file}: must be one YAML document of `key: value` lines.")
        places = {key: node.place for key, node in root.value.items()}
        return cls({str(key): value for key, value in values.items()}, str(file), places=places)

    def has(self, key: str) -> bool:
        return self.values.get(key) not in (None, "", [], {})

    def get(self, key: str, default: Any = None) -> Any:
        return self.values[key] if self.has(key) else default

    def on(self, key: str) -> bool:
        value = self.get(key)
        return bool(value) and str(value).lower() not in ("false", "no", "none", "off")

    def first(self, *keys: str) -> str:
        """Of several names of one setting, the one that is given."""
        return next(filter(self.has, keys), keys[0])

    def number(self, key: str, default: float = 0) -> float:
        value = self.get(key, default)
        with suppress(ValueError, TypeError, OverflowError):
            # YAML 1.1 takes 2e-4 for text.
            if not isinstance(value, bool) and 0 <= (number := float(value)) < math.inf:
                return number
        raise self.error(key, "must be a number that is not negative")

    def count(self, key: str, default: int = 0) -> int:
        if (number := self.number(key, default)) % 1:
            raise self.error(key, "must be a whole number")
        return self.values[key] if type(self.get(key)) is int else int(number)

    def text(self, key: str, default: str = "") -> str:
        value = self.get(key, default)
        if isinstance(value, dict | list):
            raise self.error(key, "must be text")
        return str(value)

    def word(self, key: str, default: str = "") -> str:
        return self.text(key, default).strip().lower()

    def names(self, key: str) -> list[str]:
        """From a list, or from text with commas."""
        value = self.get(key, [])
        items = value if isinstance(value, list) else self.text(key).split(",")
        if any(isinstance(item, dict | list) for item in items):
            raise self.error(key, "must be a list of names")
        return [name for item in items if (name := str(item).strip())]

    def section(self, key: str) -> "PeerConfig":
        """A mapping whose keys are accounted for one by one."""
        return self.inner(key, self.get(key, {}), f"{self.prefix}{key}")

    def inner(self, key: str, values: Any, name: str) -> "PeerConfig":
        """Likewise, for a mapping that the key holds or refers to."""
        place = self.places.get(key, self.place)
        if not isinstance(values, dict):
            raise InputError(f"{place}: {name}: must be a mapping of `key: value` lines.")
        inner = PeerConfig({str(key): value for key, value in values.items()}, place, f"{name}.")
        self._inner.append((key, inner))
        return inner

    def error(self, key: str, problem: str) -> InputError:
        return InputError(f"{self.places.get(key, self.place)}: {self.prefix}{key}: {problem}.")

    def carry(self, note: str, *keys: str) -> None:
        self._settle("carried", note, keys)

    def needless(self, note: str, *keys: str) -> None:
        self._settle("needless", note, keys)

    def lose(self, note: str, *keys: str) -> None:
        self._settle("lost", note, keys)

    def _settle(
        self, fate: Literal["carried", "needless", "lost"], note: str, keys: Iterable[str]
    ) -> None:
        """The first word on a key stands, unless a part of it turns out to be lost."""
        for key in filter(self.has, keys):
            if key not in self._fates or fate == "lost" != self._fates[key].fate:
                self._fates[key] = Fate(self.prefix + key, fate, note)

    def matching(self, patterns: str) -> list[str]:
        """The keys that are given, and still open."""
        wanted = re.compile("|".join(patterns.replace("*", ".*").split()))
        keys = filter(wanted.fullmatch, self.values)
        return [key for key in keys if self.has(key) and key not in self._fates]

    def sort_out(self, needless: Reasons, lacking: Reasons) -> None:
        """Settle the keys that no line of the new config comes from."""
        for reason, patterns in needless.items():
            self.needless(reason, *self.matching(patterns))
        for reason, patterns in lacking.items():
            for key in self.matching(patterns):
                if self.on(key):
                    self.lose(reason, key)
                else:
                    self.needless("It is off.", key)

    def lost(self) -> list[str]:
        return [one.key for one in self.fates() if one.fate == "lost"]

    def fates(self) -> list[Fate]:
        """Of every key, in the file's order."""
        fates = []
        for key in self.values:
            name = self.prefix + key
            parts = [one for its, inner in self._inner if its == key for one in inner.fates()]
            if key in self._fates:
                fates.append(self._fates[key])
            elif not self.has(key):
                fates.append(Fate(name, "needless", "It is empty."))
            elif parts:
                kinds = {one.fate for one in parts}
                fate = next(kind for kind in ("carried", "lost", "needless") if kind in kinds)
                fates.append(Fate(name, fate, "Its keys are listed one by one."))
            else:
                fates.append(Fate(name, "lost", _UNKNOWN))
            fates += parts
        return [Fate(hidden(one.key), one.fate, hidden(one.note)) for one in fates]


def hidden(text: str) -> str:
    """Without the tokens and the logins of URLs that it may hold."""
    text = re.sub(r"(?<=://)[^\s/]*@", "...", text)
    return re.sub(rf"({secrets.TOKEN.pattern})[\w-]*", "...", text)
