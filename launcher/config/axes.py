"""From a `sweep:` section's axes to its trials, each with its values and its name."""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from launcher.config.layers import RANGES, Layers, flattened, shown, within
from launcher.config.schema import Config
from launcher.config.shapes import Shape
from launcher.config.sweep import SEED, SweepConfig, can_be_swept
from launcher.config.tree import MAX_DEPTH, Node
from launcher.errors import InputError

MAX_TRIALS = 1000
_LONGEST_NAME = 96
_LONGEST_WORD = 32

Values = dict[str, Node]
"""By dotted key."""


@dataclass(frozen=True)
class Point:
    name: str
    setting: str
    """The name without the seed."""
    values: Values


def points(layers: Layers, sweep: SweepConfig) -> list[Point]:
    place, problems = layers.origin("sweep").place, list[str]()
    grid, random = layers.axes["grid"], layers.axes["random"]
    axes = [_listed(key, node, "grid", problems) for key, node in grid.items()]
    together = _together(layers.together, problems) if layers.together else []
    tied = {key: node for values in together for key, node in values.items()}
    parts = {"grid": grid, "together": tied, "random": random}
    problems += _key_problems(parts, layers)
    problems += (text for key, node in random.items() for text in _draw_problems(key, node))
    if random and not sweep.samples:
        where = layers.origin("sweep.random").place
        problems.append(f"{where}: sweep.random: needs sweep.samples, the number of draws.")
    if sweep.samples and not random:
        where = layers.origin("sweep.samples").place
        problems.append(f"{where}: sweep.samples: counts draws, but there is no sweep.random.")
    if not (problems or any(parts.values())):
        example = "grid: {train.learning_rate: [1e-4, 3e-4, 1e-3]}"
        problems.append(f"{place}: sweep: has nothing to try. Add a line such as `{example}`.")
    axes += [together] if together else []
    if (count := math.prod(map(len, axes)) * (sweep.samples or 1)) > MAX_TRIALS:
        problems.append(
            f"{place}: sweep: has {count:,} trials, and {MAX_TRIALS:,} is the most. Take values "
            "out, or draw from them with sweep.random and sweep.samples."
        )
    if problems:
        raise InputError(*dict.fromkeys(problems))
    axes += [_draws(random, sweep)] if random else []
    labels = _labels([key for part in parts.values() for key in part])
    found = []
    for combination in itertools.product(*axes):
        values = {key: node for one in combination for key, node in one.items()}
        unseeded = {key: node for key, node in values.items() if key != SEED}
        found.append(Point(_name(values, labels), _name(unseeded, labels), values))
    return found


def _listed(key: str, node: Node, part: str, problems: list[str]) -> list[Values]:
    where = f"sweep.{part}: {shown(key)}"
    if not (isinstance(node.value, list) and node.value):
        hint = " A range goes under sweep.random." * (key.rpartition(".")[2] in RANGES)
        problems.append(f"{node.place}: {where}: must be a list of values, such as [a, b].{hint}")
        return []
    axis = [{key: replace(item, file=node.file)} for item in node.value]
    problems += (f"{item.place}: {where}: has a value twice." for item in _repeated(axis))
    return axis


def _together(node: Node, problems: list[str]) -> list[Values]:
    entries = node.value if isinstance(node.value, list) else []
    axis = [dict(flattened(entry, node.file)) for entry in entries]
    if empty := [entry for entry, values in zip(entries, axis, strict=True) if not values]:
        problems.append(f"{empty[0].place}: sweep.together: an entry needs at least one key.")
        return []
    problems += (f"{item.place}: sweep.together: has an entry twice." for item in _repeated(axis))
    return axis


def _repeated(axis: list[Values]) -> Iterator[Node]:
    seen = set()
    for values in axis:
        if (identity := _identity(values)) in seen:
            yield next(iter(values.values()))
        seen.add(identity)


def _key_problems(parts: dict[str, Values], layers: Layers) -> Iterator[str]:
    seen: list[tuple[str, str]] = []
    for part, values in parts.items():
        for key, node in values.items():
            where, names = f"{node.place}: sweep.{part}: {shown(key)}", key.split(".")
            rivals = [
                (other, own)
                for other, own in seen
                if (within(key, other) or within(other, key)) and not own == part == "together"
            ]
            if not all(names) or len(names) > MAX_DEPTH:
                yield f"{where}: is not a dotted key, such as train.learning_rate."
            elif not can_be_swept(key) or (key == "merge" and '"slurm":' in node.flow()):
                yield f"{where}: cannot be swept, since the trials share their folder and jobs."
            elif rivals:
                yield f"{where}: is also set by {rivals[0][0]} in sweep.{rivals[0][1]}. Keep one."
            elif key in layers.overridden:
                yield (
                    f"{layers.origin(key).place}: {key}: is swept, so this value would not be "
                    f"used. Change its values in sweep.{part}, or give sweep=null for a single run."
                )
            seen.append((key, part))


def _draw_problems(key: str, node: Node) -> Iterator[str]:
    where = f"{node.place}: sweep.random: {shown(key)}"
    if isinstance(node.value, list):
        found: list[str] = []
        _listed(key, node, "random", found)
        yield from found
    elif not (isinstance(node.value, dict) and len(node.value) == 1):
        yield f"{where}: must be a list, {{log_uniform: [low, high]}} or {{uniform: [low, high]}}."
    elif not (bounds := _bounds(node)):
        yield f"{where}: a range is two numbers, the lower first, such as [1e-5, 1e-3]."
    elif "log_uniform" in node.value and bounds[0] <= 0:
        yield f"{where}: a log_uniform range must lie above 0."


def _bounds(node: Node) -> tuple[float, float] | None:
    assert isinstance(node.value, dict)
    [ends] = node.value.values()
    match [end.number for end in ends.value] if isinstance(ends.value, list) else None:
        case [int() | float() as low, int() | float() as high] if 0 < high - low < math.inf:
            return low, high
    return None


def _draws(random: Values, sweep: SweepConfig) -> list[Values]:
    """Repeats are skipped, so short lists may give fewer than were asked for."""
    assert sweep.samples
    found: dict[str, Values] = {}
    for number in range(50 * sweep.samples):
        values = {key: _drawn(key, node, sweep.seed, number) for key, node in random.items()}
        found.setdefault(_identity(values), values)
        if len(found) == sweep.samples:
            break
    return list(found.values())


def _drawn(key: str, node: Node, seed: int, number: int) -> Node:
    """It depends on no other key or draw, and on no library's generator."""
    share = int(_digest(f"{seed} {key} {number}")[:13], 16) / 16**13
    if isinstance(node.value, list):
        return replace(node.value[int(share * len(node.value))], file=node.file)
    bounds = _bounds(node)
    assert bounds
    low, high = bounds
    whole = isinstance(low, int) and isinstance(high, int) and _counts(key)
    end = high + whole
    value = low * (end / low) ** share if "log_uniform" in node.value else low + share * (end - low)
    value = math.floor(value) if whole else float(f"{value:.3g}")
    return Node(repr(min(max(value, low), high)), node.place)


def _counts(key: str) -> bool:
    """Whether a range between whole numbers holds only those."""
    shape: Shape | None = Shape.of(Config)
    for name in key.split("."):
        shape = shape and shape.child(name)
    return not (shape and shape.takes(float) and not shape.takes(int)) and "dropout" not in key


def _labels(keys: list[str]) -> dict[str, str]:
    """Each key's last part, unless that says too little."""

    def short(key: str) -> str:
        return re.sub(r"\.(name|type|path)$", "", key).rpartition(".")[2]

    shorts = [short(key) for key in set(keys)]
    return {key: short(key) if shorts.count(short(key)) == 1 else key for key in keys}


def _name(values: Values, labels: dict[str, str]) -> str:
    """Such as `learning_rate-0.001_r-8`. A hash stands in for whatever a name cannot hold."""
    keys = sorted(values, key=lambda key: (key == SEED, labels[key]))
    words = [(_word(labels[key]), _word(_plain(values[key]))) for key in keys]
    name = "_".join(f"{label}-{word}" for label, word in words) or "all"
    if len(name) > _LONGEST_NAME:
        return f"{name[: _LONGEST_NAME - 9]}-{_digest(name)[:8]}"
    return name


def _word(value: Any) -> str:
    """Different values differ also on a disk that ignores letter case."""
    text = json.dumps(value, sort_keys=True)
    if isinstance(value, str):
        is_plain = re.fullmatch(r"[a-z][a-z0-9.]*((_[a-z0-9.]+)*|(-[a-z0-9.]+)*)", value)
        if is_plain and len(value) <= _LONGEST_WORD and value not in ("true", "false", "null"):
            return value
    elif not isinstance(value, list | dict):
        return text.replace("+", "")
    readable = value.rstrip("/").rpartition("/")[2] if isinstance(value, str) else text
    slug = re.sub(r"[^a-z0-9._]+", "-", readable.lower())[:_LONGEST_WORD].strip("-.")
    return f"{slug}-{_digest(text)[:6]}".lstrip("-")


def _plain(node: Node) -> Any:
    """The same for 1 and 1.0, as for 1e-4 and 0.0001."""
    value = node.plain()
    if type(value) not in (int, float):
        return value
    return int(value) if float(value).is_integer() and abs(value) < 2**63 else float(value)


def _identity(values: Values) -> str:
    return json.dumps({key: _plain(node) for key, node in values.items()}, sort_keys=True)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()
