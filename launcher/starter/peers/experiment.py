"""The config that an import builds up, line by line."""

import json
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from launcher.config.schema import Config
from launcher.starter.draft import Line, path_from
from launcher.starter.peers.settings import PeerConfig, hidden

_ORDER = ("asks", *Config.model_fields)
_PARENTS = 4
"""A config lies up to this deep in the project whose root its paths start from."""


@dataclass
class Experiment:
    peer: str
    theirs: PeerConfig
    file: Path
    folder: Path
    """Of the file to be written."""
    gpus: int | None
    notes: list[str] = field(default_factory=list)
    _lines: dict[str, Line] = field(default_factory=dict)
    _asks: dict[str, str] = field(default_factory=dict)

    def put(
        self, key: str, value: Any, *sources: str, of: PeerConfig | None = None, comment: str = ""
    ) -> None:
        """Write a line that stands for these keys of theirs, or for their default."""
        of = of or self.theirs
        try:
            text = json.dumps(value, allow_nan=False)
        except (TypeError, ValueError):
            raise of.error(of.first(*sources), "is not a value of this setting") from None
        if hidden(text) != text:
            of.lose("It holds a secret, which is not copied.", *sources)
            self.leave_open(key, "The imported value holds a secret. Give it without that.")
            return
        if sources and not any(map(of.has, sources)):
            comment = comment or f"{self.peer}'s default"
        of.carry(key, *sources)
        self._lines[key] = Line(key, value, comment)

    def value(self, key: str) -> Any:
        line = self._lines.get(key)
        return line.value if line and not line.off else None

    def mark(self, key: str, todo: str) -> None:
        """Mark a line whose value is a guess. `check` warns of it."""
        line = self._lines.get(key) or Line(key, None)
        self._lines[key] = replace(line, todo=f"{line.todo} {hidden(todo)}".strip())

    def leave_open(self, key: str, todo: str, example: Any = "FILL_IN") -> None:
        """Mark a line for which there is no value. The config is refused until it has one."""
        example = example if hidden(str(example)) == str(example) else "FILL_IN"
        self._lines[key] = Line(key, example, todo=hidden(todo), off=True)
        if key not in ("output", "model.name", "data.train"):  # The schema requires these.
            self._asks.setdefault(key, "a value on the line that is marked TODO")

    def lack(self, key: str, feature: str, *sources: str, of: PeerConfig | None = None) -> None:
        """Without this feature it is another experiment, which only the user may choose."""
        feature = hidden(feature)
        (of or self.theirs).lose(f"The launcher lacks {feature}.", *sources)
        self._asks[key] = f"it only to train without {feature}, which the launcher lacks"
        todo = f"The launcher lacks {feature}. Give a value to train another experiment."
        self.leave_open(key, todo, self.value(key) or "FILL_IN")

    def by_hand(self, key: str, feature: str, page: str, *sources: str) -> None:
        """The launcher has this feature, but the peer's settings for it are not translated."""
        said = f"The import lacks {feature}. Write its settings as docs/{page} shows."
        self.theirs.lose(said, *sources)
        self._asks[key] = f"it as docs/{page} shows, since the import lacks {feature}"
        self.leave_open(key, said, "FILL_IN")

    def roots(self) -> list[Path]:
        """Where the peer may have been started, which is what its paths are relative to."""
        return [Path(), *self.file.absolute().parents[: _PARENTS + 1]]

    def find(self, name: str) -> Path | None:
        paths = (root / os.path.expanduser(name) for root in self.roots())  # noqa: PTH111
        return next(filter(os.path.exists, paths), None) if name else None

    def located(self, name: str) -> str:
        """A path as the new file must give it. A hub name stays."""
        found = self.find(name)
        return path_from(self.folder, found) if found else name

    def lines(self) -> list[Line]:
        lines = [line for line in self._lines.values() if line.off or line.key not in self._asks]
        lines += [
            replace(line, off=True, todo=f"Give {self._asks[key]}.")
            for key, line in self._lines.items()
            if key in self._asks and not line.off
        ]
        self._require_valid([line for line in lines if not line.off])
        if self._asks:
            comment = "This config is refused until these keys have a value."
            lines.append(Line("asks", self._asks, comment))
        return sorted(lines, key=lambda line: _ORDER.index(line.key.partition(".")[0]))

    def _require_valid(self, lines: list[Line]) -> None:
        values: dict[str, Any] = {"output": "o", "model": {"name": "m"}, "data": {"train": "t"}}
        for line in lines:
            section, _, name = line.key.rpartition(".")
            (values.setdefault(section, {}) if section else values)[name] = line.value
        try:
            Config.model_validate(values)
        except ValidationError as failure:
            error = failure.errors()[-1]
            ours = ".".join(map(str, error["loc"][:2]))
            keys = [one.key for one in self.theirs.fates() if one.note == ours] or [ours]
            problem = error["msg"].removeprefix("Value error, ").replace("Input should", "must")
            raise self.theirs.error(keys[0], f"{problem}, as {ours}") from None
