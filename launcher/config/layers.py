"""Files and overrides, laid over each other into plain values that remember their origin."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import NoneType
from typing import Any

from launcher.config import hints, peers, sites, tree
from launcher.config.locations import absolute
from launcher.config.rules import EITHER
from launcher.config.schema import Config
from launcher.config.shapes import Shape
from launcher.config.tree import COMMAND_LINE, Node
from launcher.errors import InputError, did_you_mean
from launcher.plugins import is_reference

MAX_FILES = 32
RANGES = ("uniform", "log_uniform")

ConfigSource = Path | Node
"""A file, or what a Python program gave in its place."""
Override = str | Node
"""`key.path=value` from the command line, or a Python program's key and value."""

_RIVALS = [
    ("data.eval", "data.eval_size"),
    *((f"train.{a}", f"train.{b}") for a, b in EITHER.items()),
]
"""Of each pair, a later layer's key replaces an earlier layer's other key."""


@dataclass(frozen=True)
class Origin:
    place: str
    file: Path | None
    """None for the command line, and for values from a Python program."""

    @property
    def folder(self) -> Path:
        """What a relative path is relative to."""
        return self.file.parent if self.file else Path.cwd()


def join(key: str, name: str | int) -> str:
    return f"{key}.{name}" if key else str(name)


def shown(value: Any) -> str:
    """A user's text for a message. A misplaced `NAME=value` may hold a secret."""
    return re.sub(r"=.*", "=...", str(value), flags=re.DOTALL)[:80]


def within(key: str, outer: str) -> bool:
    return key == outer or key.startswith(f"{outer}.")


@dataclass
class Layers:
    values: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, Origin] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    uncertain: set[str] = field(default_factory=set)
    """Keys that the user probably meant to give, so that their absence is not reported too."""
    files: int = 0
    axes: dict[str, dict[str, Node]] = field(default_factory=lambda: {"grid": {}, "random": {}})
    """Those parts of `sweep:`, by swept key. What a value is, only its trial's key can tell."""
    together: Node | None = None
    overridden: set[str] = field(default_factory=set)
    """The dotted keys of the overrides."""
    _task_options: list[tuple[str, Node, Shape]] = field(default_factory=list)
    """Keys under `task:` of no built-in task. Only the last layer shows if the task is a user's."""

    def __post_init__(self) -> None:
        self._questions = sites.Questions(self.problems)

    @classmethod
    def read(cls, source: ConfigSource, overrides: Sequence[Override]) -> "Layers":
        layers = cls()
        try:
            if isinstance(source, Node):
                layers._add_extending(source, None, ())
                whole = Origin(source.place, None)
            elif re.match(r"[\w.]+=", str(source)) and not source.exists():
                raise InputError(
                    f"{COMMAND_LINE}: {shown(source)}: is an override, and a config file must come "
                    "before it. `launcher init DATA --model MODEL` writes one."
                )
            else:
                layers._add_file(source, ())
                whole = Origin(str(source), source.parent.resolve() / source.name)
        except InputError as error:
            layers._settle_task_options()
            raise InputError(*layers.problems, *error.problems) from None
        layers.origins[""] = whole
        for number, override in enumerate(overrides, 1):
            try:
                if isinstance(override, str):
                    override = parse_override(override, number, layers.problems)
                layers._add(override, override.file)
                layers.overridden.update(key for key, _ in flattened(override, None))
            except InputError as error:
                layers.problems += error.problems
        layers._settle_task_options()
        layers._questions.settle(layers.values, whole.place)
        return layers

    def origin(self, key: str) -> Origin:
        """Of the key, or else of the nearest section around it."""
        while key not in self.origins:
            key = key.rpartition(".")[0]
        return self.origins[key]

    def _add_file(self, path: Path, children: tuple[Path, ...]) -> None:
        self.files += 1
        root = tree.parse(tree.read_text(path), str(path), self.problems)
        if isinstance(root.value, dict) and (advice := peers.redirection(root.value, str(path))):
            self.problems.clear()
            raise InputError(advice)
        self._add_extending(root, path.parent.resolve() / path.name, (*children, path.resolve()))

    def _add_extending(self, root: Node, file: Path | None, chain: tuple[Path, ...]) -> None:
        """The files that it extends, and then its own keys."""
        if not isinstance(root.value, dict):
            raise InputError(f"{root.place}: must hold `key: value` lines, like `output: runs/a`.")
        folder, own = Origin(root.place, file).folder, dict(root.value)
        extends = own.pop("extends", Node([], root.place))
        for parent in extends.value if isinstance(extends.value, list) else [extends]:
            if parent.null:
                continue
            try:
                parent_path = self._parent(parent, folder, chain)
            except ValueError as error:
                raise InputError(f"{parent.place}: extends: {error}") from None
            self._add_file(parent_path, chain)
        self._add(Node(own, root.place), file)

    def _parent(self, parent: Node, folder: Path, chain: tuple[Path, ...]) -> Path:
        if not isinstance(parent.value, str):
            raise ValueError("must be a file, a site's name, or a list of these.")
        path = absolute(parent.value, folder)
        names = sites.shipped() if re.fullmatch(r"[\w.-]+", parent.value) else {}
        if parent.value in names:
            # A user's own file of that name may in turn extend the shipped one.
            own = (path, path.with_suffix(".yaml"), path.with_suffix(".yml"))
            usable = (file for file in own if file.is_file() and file.resolve() not in chain)
            path = next(usable, names[parent.value])
        if path.resolve() in chain:
            circle = " -> ".join(file.name for file in (*chain, path))
            raise ValueError(f"goes in a circle: {circle}.")
        if self.files >= MAX_FILES:
            raise ValueError(f"reads more than {MAX_FILES} files.")
        if not path.is_file():
            files = (
                file.name for file in path.parent.glob("*.y*ml") if file.resolve() not in chain
            )
            near = did_you_mean(path.name, files) or did_you_mean(path.stem, names)
            if names and not path.suffix:
                near = did_you_mean(path.name, names) or near or f" Sites: {', '.join(names)}."
            raise ValueError(f"there is no file {path}.{near}")
        return path

    def _add(self, root: Node, file: Path | None) -> None:
        earlier = dict(self.origins)
        if isinstance(root.value, dict):
            folder = Origin(root.place, file).folder
            root = Node(self._questions.take_from(root.value, folder), root.place)
        self.values = self._lay(root, self.values, Shape.of(Config), "", file)
        for pair in _RIVALS:
            kept = [key for key in pair if self.origins.get(key) is earlier.get(key)]
            section = self.values.get(pair[0].partition(".")[0])
            if len(kept) == 1 and isinstance(section, dict):
                names = [key.partition(".")[2] for key in pair]
                if all(section.get(name) is not None for name in names):
                    del section[kept[0].partition(".")[2]]

    def _lay(self, node: Node, under: Any, shape: Shape, key: str, file: Path | None) -> Any:
        """The node's value over the earlier one. Mappings are merged; all else is replaced."""
        if isinstance(under, dict) and shape.section and node.switch:
            return under
        if not (isinstance(node.value, dict) and isinstance(under, dict)):
            under = {}
            for stale in [known for known in self.origins if within(known, key)]:
                del self.origins[stale]
        self.origins[key] = Origin(node.place, file)
        self._note_axes(node, key, file)

        if isinstance(node.value, str):
            return _scalar(node, shape)
        if isinstance(node.value, list):
            inner = shape if shape.takes(Any) else shape.items
            return [
                self._lay(item, None, inner, join(key, index), file)
                for index, item in enumerate(node.value)
            ]
        values = dict(under)
        for name, item in node.value.items():
            child, dotted = shape if shape.takes(Any) else shape.child(name), join(key, name)
            if child is None and key == "task":
                self._task_options.append((name, item, shape))
                values[name] = self._lay(item, values.get(name), Shape.of(Any), dotted, file)
            elif child is None:
                self._unknown(name, item, shape, key)
            elif not item.empty or child.takes(str) or not child.holds_more:
                values[name] = self._lay(item, values.get(name), child, dotted, file)
            elif child.section and child.takes(NoneType):
                self.uncertain.add(dotted)
                self.problems.append(
                    f"{item.place}: {dotted}: is empty. Indent its keys below it, write "
                    f"`{name}: {{}}` to turn it on with the defaults, or `{name}: null` for off."
                )
            elif item.place == COMMAND_LINE:  # Probably a shell variable that is not set.
                self.problems.append(f"{item.place}: {dotted}: has no value.")
        return values

    def _note_axes(self, node: Node, key: str, file: Path | None) -> None:
        is_mapping = isinstance(node.value, dict)
        for part, axes in self.axes.items():
            if key in ("sweep", f"sweep.{part}") and not is_mapping:
                axes.clear()
            elif key == f"sweep.{part}":
                for name, axis in flattened(node, file, ranges=part == "random"):
                    axes[name] = axis
                    if axis.null and not axis.empty:  # A later layer takes an axis out.
                        del axes[name]
        if key == "sweep.together" or (key == "sweep" and not is_mapping):
            self.together = replace(node, file=file) if isinstance(node.value, list) else None

    def _settle_task_options(self) -> None:
        task = self.values.get("task")
        task = task if isinstance(task, dict) else {}
        if not is_reference(str(task.get("type"))):
            for name, node, shape in self._task_options:
                task.pop(name, None)
                self._unknown(name, node, shape, "task")

    def _unknown(self, name: str, node: Node, shape: Shape, key: str) -> None:
        siblings = [*(shape.section or Config).model_fields, *([] if key else ["extends"])]
        meant, advice = hints.for_key(name, key, siblings)
        advice = advice or f" Known here: {', '.join(siblings)}."
        self.uncertain.update([meant] if meant else [])
        self.problems.append(f"{node.place}: {join(key, shown(name))}: is not a known key.{advice}")


def _scalar(node: Node, shape: Shape) -> Any:
    """A switch or a number only where the schema wants one, so that `account: 007` stays text."""
    if node.null or shape.takes(Any):
        return node.plain()
    if node.switch is not None and (shape.takes(bool) or (shape.section and not shape.takes(str))):
        return node.switch
    if node.number is not None and shape.takes(int, float) and not shape.takes(str):
        return node.number
    lowered = str(node.value).strip().lower()
    return lowered if lowered in shape.choices else node.value


def parse_override(text: str, number: int, problems: list[str]) -> Node:
    key, equals, value = text.partition("=")
    names = key.strip().split(".")
    if not equals or not all(names) or len(names) > tree.MAX_DEPTH:
        # Not shown, as it may be a secret that lost its name to a space.
        raise InputError(
            f"{COMMAND_LINE}: override {number} is not of the form key.path=value, without "
            "spaces, such as train.steps=100."
        )
    if names == ["extends"]:
        raise InputError(f"{COMMAND_LINE}: extends: can only be given in a file.")
    if value.startswith(("[", "{", '"', "'")):
        node = tree.parse(value, COMMAND_LINE, problems)
    else:
        # The shell has done the quoting: `*.jsonl` and `a: b # c` are text.
        node = Node(value, COMMAND_LINE)
    return nested(names, node)


def nested(names: Sequence[str], node: Node) -> Node:
    """The layer that gives this value to the key with these parts."""
    for name in reversed(names):
        node = Node({name: node}, node.place, file=node.file)
    return node


def flattened(
    node: Node, file: Path | None, key: str = "", ranges: bool = False
) -> Iterator[tuple[str, Node]]:
    """A mapping's values by dotted key. With `ranges`, a range is one value."""
    inner = node.value if isinstance(node.value, dict) else {}
    if key and (not inner or (ranges and inner.keys() & RANGES)):
        yield key, replace(node, file=file)
        return
    for name, item in inner.items():
        yield from flattened(item, file, join(key, name), ranges)


def as_argument(override: Override) -> str:
    """As it would be written on the command line."""
    if isinstance(override, str):
        return override
    names: list[str] = []
    while isinstance(override.value, dict) and len(override.value) == 1:
        [(name, inner)] = override.value.items()
        if not re.fullmatch(r"[\w-]+", name):
            break
        names, override = [*names, name], inner
    return f"{'.'.join(names)}={override.flow()}"
