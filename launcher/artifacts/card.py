"""A model card, as the hub reads it. It is handed on, so it holds no path and none of the data."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from launcher.artifacts.damage import CARD
from launcher.artifacts.findable import HubName
from launcher.artifacts.pinned import PinnedModel
from launcher.version import __version__

_UNNAMED = "a local model"
_SHOWN_OF_AN_ADAPTER = (
    *("peft_type", "r", "lora_alpha", "lora_dropout", "use_rslora", "use_dora", "rank_pattern"),
    *("alpha_pattern", "oft_block_size", "boft_block_size", "target_modules", "target_parameters"),
    "modules_to_save",
)


@dataclass
class Card:
    base: PinnedModel
    found_as: HubName | None
    settings: dict[str, Any] = field(default_factory=dict)
    scores: dict[str, tuple[float | None, float]] = field(default_factory=dict)
    """On the held-out rows, before and after training."""
    datasets: list[str] = field(default_factory=list)
    """Those of the hub."""

    @property
    def base_name(self) -> str:
        return self.found_as.name if self.found_as else self.base.path.name

    def text(self, what: str, metadata: dict[str, Any], sections: dict[str, str]) -> str:
        """`what` says what the folder holds, and the base's name follows it."""
        head = metadata | _licence(self.base.path)
        head |= {"base_model": self.found_as.name} if self.found_as else {}
        head |= {"datasets": self.datasets} if self.datasets else {}
        base = _linked(self.found_as) if self.found_as else _UNNAMED
        later = {"Held-out scores": self._scores()} if self.scores else {}
        later |= {"Settings": fenced(_yaml(self.settings), "yaml")} if self.settings else {}
        parts = [
            f"---\n{_yaml(head)}---",
            f"# {what} {_plain(self.base_name.rpartition('/')[2])}",
            f"The base is {base}, whose licence applies. Written by launcher {__version__}.",
            *(f"## {title}\n\n{text.rstrip()}" for title, text in (sections | later).items()),
        ]
        return "\n\n".join(parts) + "\n"

    def _scores(self) -> str:
        rows = (
            f"| {_plain(name)} | {'' if before is None else f'{before:.4f}'} | {after:.4f} |"
            for name, (before, after) in self.scores.items()
        )
        return "\n".join(["| Metric | Before training | After |", "|---|---|---|", *rows])


def with_base(text: str, base: HubName) -> str:
    """A card of ours that names no base, with this one. Any other stays as it is."""
    if f"The base is {_UNNAMED}," not in text or re.search("(?m)^base_model:", text):
        return text
    named = text.replace("\n---\n", "\n" + _yaml({"base_model": base.name}) + "---\n", 1)
    return named.replace(_UNNAMED, _linked(base), 1).replace("serve BASE ", f"serve {base.name} ")


def _linked(base: HubName) -> str:
    revision = f" at revision `{base.revision}`" * bool(base.revision)
    return f"[{base.name}](https://huggingface.co/{base.name}){revision}"


def of_adapter(config: dict[str, Any]) -> dict[str, Any]:
    """The settings that matter of an adapter_config.json."""
    shown = {key: config[key] for key in _SHOWN_OF_AN_ADAPTER if config.get(key)}
    for key, value in shown.items():
        if isinstance(value, list | set):
            shown[key] = sorted({str(name).rpartition(".")[2] for name in value})
    return shown


def fenced(text: str, language: str) -> str:
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", text)))
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def listed(lines: list[str]) -> str:
    return "".join(f"- {line}\n" for line in lines)


def _plain(name: str) -> str:
    return re.sub(r"[^\w@ .+-]", "_", name)


def _licence(base: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, yaml.YAMLError):
        head = re.match(r"---\n(.*?)\n---", (base / CARD).read_text("utf-8-sig"), re.DOTALL)
        if head and isinstance(own := yaml.safe_load(head[1]), dict):
            return {key: one for key, one in own.items() if str(key).startswith("license")}
    return {}


def _yaml(data: dict[str, Any]) -> str:
    return yaml.safe_dump(data, sort_keys=False, allow_unicode=True)
