"""The site files that come with the launcher, and what a site file asks of its user."""

import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from launcher.config.locations import absolute
from launcher.config.tree import Node
from launcher.errors import did_you_mean

KEYS = ("asks", "site")
_BLANK = re.compile(r"\{(site\.\w+)\}")
_IMAGE = re.compile(r"(?!\w+://).*\.(sif|sqsh|squashfs|toml)")


def shipped() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    # A wheel has them inside the package, a checkout beside it.
    files = [*package.glob("sites/*.yaml")] or package.parent.glob("slurm/sites/*.yaml")
    return {path.stem: path for path in sorted(files)}


@dataclass
class Questions:
    """`asks` names what a user must give: keys of the config, or the blanks `{site.NAME}`."""

    problems: list[str]
    _hints: dict[str, Node] = field(default_factory=dict)
    _answers: dict[str, tuple[Node, Path]] = field(default_factory=dict)

    def take_from(self, layer: dict[str, Node], folder: Path) -> dict[str, Node]:
        """The layer's other keys."""
        self._hints |= self._texts(layer, "asks")
        for name, node in self._texts(layer, "site"):
            self._answers[f"site.{name}"] = node, folder
        return {key: node for key, node in layer.items() if key not in KEYS}

    def settle(self, values: dict[str, Any], place: str) -> None:
        """Fill in the blanks under `slurm`, and report at `place` what is missing."""
        asked = [key for key in self._hints if key.startswith("site.")]
        for key, (node, _) in self._answers.items():
            if key not in asked:
                near = did_you_mean(key, asked)
                self.problems.append(f"{node.place}: {key}: no extended file asks for it.{near}")
        blanks: set[str] = set()
        if queued := isinstance(values.get("slurm"), dict):
            values["slurm"] = self._filled(values["slurm"], blanks, in_shell=False)
        for key, hint in self._hints.items():
            # A site asks nothing of a run on this machine. An imported config asks for itself.
            if not (queued or hint.place.rpartition(":")[0] == place):
                continue
            if key in blanks if key in asked else not _is_given(values, key):
                site = Path(hint.place.rpartition(":")[0] or hint.place).name
                self.problems.append(f"{place}: {key}: is required by {site}. Give {hint.value}.")

    def _texts(self, layer: dict[str, Node], key: str) -> Iterator[tuple[str, Node]]:
        if not (section := layer.get(key)) or section.null:
            return
        if not isinstance(section.value, dict):
            advice = " To use a site's file, name it under `extends`." * (key == "site")
            self.problems.append(
                f"{section.place}: {key}: must be a mapping, such as {{name: value}}.{advice}"
            )
            return
        for name, node in section.value.items():
            if isinstance(node.value, str) and not node.null:
                yield name, node
            else:
                self.problems.append(f"{node.place}: {key}.{name}: must be text.")

    def _filled(self, value: Any, blanks: set[str], in_shell: bool) -> Any:
        def fill(blank: re.Match[str]) -> str:
            if blank[1] in self._hints and blank[1] in self._answers:
                answer = self._answer(blank[1])
                return shlex.quote(answer) if in_shell else answer
            blanks.add(blank[1])
            return blank[0]

        if isinstance(value, dict):
            return {key: self._filled(one, blanks, key == "setup") for key, one in value.items()}
        if isinstance(value, list):
            return [self._filled(one, blanks, in_shell) for one in value]
        return _BLANK.sub(fill, value) if isinstance(value, str) else value

    def _answer(self, key: str) -> str:
        node, folder = self._answers[key]
        try:
            return ",".join(_located(part, folder) for part in str(node.value).split(","))
        except ValueError as error:
            self.problems.append(f"{node.place}: {key}: {error}")
            return str(node.value)


def _located(text: str, folder: Path) -> str:
    """A path is made absolute. Other text, such as an image's name in a registry, stays."""
    if not (_IMAGE.fullmatch(text) or text.startswith(("./", "../", "~", "$"))):
        return text
    path = absolute(text, folder)
    if _IMAGE.fullmatch(text) and not path.exists():
        raise ValueError(f"there is no file {path}.")
    return str(path)


def _is_given(values: Any, key: str) -> bool:
    """Also as `null`, which asks for the cluster's default."""
    if key == "slurm.account" and os.environ.get("SBATCH_ACCOUNT"):
        return True
    for name in key.split("."):
        if not isinstance(values, dict) or name not in values:
            return False
        values = values[name]
    return True
