"""The shortest settings with which PEFT selects exactly some modules and parameters."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from functools import cache
from typing import Any

import peft
from transformers import PreTrainedModel

from launcher.compat.peft_targets import rewritten
from launcher.models.towers import towers


def selecting(
    adapter: peft.PeftConfig,
    base: PreTrainedModel,
    modules: Collection[str],
    parameters: Collection[str],
) -> dict[str, Any]:
    """Lists of names, never a regular expression, which PEFT widens on some mixtures."""

    @cache
    def is_plain(name: str) -> bool:
        """Whether PEFT takes it for modules alone, and not for fused experts too."""
        try:
            alone = rewritten(peft.LoraConfig(target_modules=[name]), base)
        except ValueError:
            return False
        return not alone.target_parameters

    others = {name for name, _ in base.named_modules()}.difference(modules)
    can_exclude = hasattr(adapter, "exclude_modules")
    if not can_exclude:  # Otherwise the towers are excluded when the config is saved.
        for path, tower in towers(base).items():
            others.update(name for name, _ in tower.named_modules(prefix=path))
    names = _endings(modules, others, is_plain, can_exclude)
    ends = tuple(f".{name}" for name in names)
    other_parameters = {name for name, _ in base.named_parameters()}.difference(parameters)
    options = {
        "target_modules": names,
        "exclude_modules": _pattern(name for name in others if f".{name}".endswith(ends)),
        "target_parameters": _endings(parameters, other_parameters, lambda n: "." in n) or None,
        "layers_to_transform": None,
        "layers_pattern": None,
    }
    return {key: value for key, value in options.items() if hasattr(adapter, key)}


def _endings(
    wanted: Iterable[str],
    others: Iterable[str],
    allowed: Callable[[str], bool],
    can_exclude: bool = False,
) -> list[str]:
    """Where others can be excluded, that is preferred to listing each layer."""
    taken = {ending for name in others for ending in _each_ending(name)}

    def shortest(name: str) -> str:
        endings = [one for one in _each_ending(name) if not one.partition(".")[0].isdigit()]
        general = [one for one in endings if not re.search(r"\.\d+(\.|$)", one)]
        choices = [one for one in general if one not in taken]
        choices += general if can_exclude else []
        choices += [one for one in endings if one not in taken]
        return next(filter(allowed, choices), name)

    found = set(map(shortest, wanted))
    return sorted(name for name in found if found.isdisjoint(_each_ending(name)[:-1]))


def _each_ending(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[start:]) for start in reversed(range(len(parts)))]


def _pattern(names: Iterable[str]) -> str | None:
    """A regular expression for just these, with one alternative for all layers."""
    layers = defaultdict(list)
    for name in names:
        parts = re.fullmatch(r"(.*?\.)(\d+)(\..*)", name)
        before, number, after = parts.groups() if parts else (name, "", "")
        layers[before, after].append(number)
    alternatives = [
        re.escape(before) + f"({'|'.join(sorted(numbers, key=int))})" + re.escape(after)
        if after
        else re.escape(before)
        for (before, after), numbers in sorted(layers.items())
    ]
    return "|".join(alternatives) or None
