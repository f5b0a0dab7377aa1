"""Decides which of a base's modules and parameters get an adapter."""

import copy
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, get_args

import peft
from peft.tuners.tuners_utils import check_target_module_exists
from torch import nn
from transformers import PreTrainedModel

from launcher.artifacts import kinds
from launcher.artifacts.pinned import PinnedModel
from launcher.compat import peft_targets
from launcher.config.schema import AdapterConfig, Config
from launcher.errors import InputError
from launcher.models import purpose, released
from launcher.models.adapters import peft_config, with_own_targets
from launcher.models.mixture import mixture_of
from launcher.models.reach import Reach, indexers, reach_of
from launcher.models.target_names import selecting
from launcher.models.towers import towers
from launcher.runs.targets import LeftOut, Reason, Targets

_NOT_ON_PARAMETERS = ("lora_dropout", "use_dora", "lora_bias", "fan_in_fan_out")


@dataclass
class _Selection:
    adapter: Any
    """The config as PEFT reads it on this base."""
    names: list[str]
    """Of modules and parameters."""
    left_out: dict[str, Reason] = field(default_factory=dict)


def choose_targets(
    config: Config,
    model: PinnedModel,
    init_from: PinnedModel | None,
    base: PreTrainedModel,
    shrunken: PreTrainedModel | None,
    all_linear: bool = False,
) -> Targets:
    """With `all_linear`, that is the default, as it was in an earlier release."""

    def fitted(adapter: peft.PeftConfig) -> peft.PeftConfig:
        released.translate(adapter, base)
        purpose.fit(adapter, base, kinds.kind(config, model), bool(init_from))
        return adapter

    chooser = _Chooser(base, None if shrunken is None else reach_of(shrunken))
    adapter = fitted(peft_config(config, init_from))
    if not init_from:
        return chooser.choose(config.adapter, adapter, all_linear)
    repeated = with_own_targets(config, adapter)
    return chooser.keep(config.adapter, adapter, repeated and fitted(repeated))


class _Chooser:
    """Without a `reach`, it goes by the base's structure alone."""

    def __init__(self, base: PreTrainedModel, reach: Reach | None) -> None:
        self._base, self._mixture, self._indexers = base, mixture_of(base), indexers(base)
        self._experts = set(self._mixture.experts)
        self._modules = dict(base.named_modules())
        self._parameters = dict(base.named_parameters(remove_duplicate=False))
        self._reach = reach or Reach(
            idle=self._indexers,
            irregular={
                name
                for name in self._mixture.routers
                if isinstance(layer := self._modules.get(name), nn.Linear)
                and type(layer).forward is not nn.Linear.forward
            },
        )

    def choose(self, section: AdapterConfig, adapter: Any, all_linear: bool) -> Targets:
        default = _is_default(section)
        if all_linear and False in map(vars(adapter).get, ("init_lora_weights", "init_weights")):
            self._reach.idle = set()  # Random adapters there are a part of what has been trained.
        chosen = self._select(section, adapter, default and not all_linear)
        modules = [name for name in chosen.names if name in self._modules]
        parameters = [name for name in chosen.names if name not in self._modules]
        self._require_possible(section, adapter, chosen, parameters)
        targets = self._described(chosen)
        if default and all_linear:
            targets.inherited = {*chosen.names} != {*self._select(section, adapter, True).names}
        literal = not _is_all_linear(adapter) and self._named(adapter) == chosen.names
        literal &= hasattr(adapter, "exclude_modules") or not any(self._in_towers(adapter))
        if literal and self._read(adapter, section.experts).names == chosen.names:
            return targets  # The user's own words say it.
        targets.options = selecting(adapter, self._base, modules, parameters)
        for key in ("rank_pattern", "alpha_pattern"):
            patterns = getattr(chosen.adapter, key, None) or {}
            if patterns != (own := getattr(adapter, key, None) or {}):
                # PEFT doubles the rank where it takes two projections for a fused one.
                fused = not set(parameters).isdisjoint(self._mixture.fused)
                targets.options[key] = patterns if fused else own
        return targets

    def keep(self, section: AdapterConfig, stored: Any, repeated: Any | None) -> Targets:
        """Those of `adapter.init_from`. `repeated` is that config with the user's targets in it."""
        kept = self._read(stored, None)
        targets, name = self._described(kept), section.init_from
        if section.experts not in (None, targets.experts) and self._experts:
            raise InputError(
                f"adapter.experts: {name} has {'' if targets.experts else 'no '}adapters on the "
                "routed experts. Leave the key out: an adapter keeps its settings."
            )
        if repeated is not None:
            theirs = {name for name in kept.names if not self._is_idle(name)}
            defaults = {False, _is_default(section)}  # Today's, or an earlier release's.
            readings = (self._select(section, repeated, default) for default in defaults)
            differences = [sorted(theirs ^ {*reading.names}) for reading in readings]
            if all(differences):
                odd = self._counted(differences[-1])
                raise InputError(
                    f"adapter.target_modules: these targets differ from those of {name} in "
                    f"{', '.join(odd)}. Leave the key out: an adapter keeps its settings."
                )
        return targets

    def _select(self, section: AdapterConfig, adapter: Any, default: bool) -> _Selection:
        if default:
            asked = _Selection(adapter, self._named(peft_targets.expanded(adapter, self._base)))
        else:
            asked = self._read(adapter, section.experts)
        if section.experts:
            asked.names = list(dict.fromkeys([*asked.names, *self._permitted_experts(adapter)]))
        without_experts = section.experts is False or (default and not section.experts)
        for name in asked.names:
            if without_experts and name in self._experts:
                asked.left_out[name] = "experts"
            elif default and (name in self._mixture.routers or name.endswith("router")):
                asked.left_out[name] = "router"
            elif name in self._indexers and (default or self._is_idle(name)):
                asked.left_out[name] = "indexer"
            elif self._is_idle(name):
                asked.left_out[name] = "no_gradient"
            elif self._is_unsupported(adapter, name):
                asked.left_out[name] = "unsupported"
        if default:  # Those that are no linear layers.
            weights = (
                n for n in self._parameters if n in self._mixture.routers and "bias" not in n
            )
            for name in weights:
                if self._parameters[name].ndim == 2 and _owner(name) not in asked.left_out:
                    asked.left_out[name] = "router"
        asked.names = [name for name in asked.names if name not in asked.left_out]
        return asked

    def _read(self, adapter: Any, experts: bool | None) -> _Selection:
        """What PEFT would make of the config."""
        try:
            adapter = peft_targets.rewritten(adapter, self._base)
        except ValueError as error:  # It names a part of the experts' fused projection.
            if experts is None:
                raise InputError(
                    f"adapter.target_modules: {error} Name both, or set adapter.experts to say "
                    "whether the routed experts are meant."
                ) from None
        return _Selection(adapter, self._named(peft_targets.expanded(adapter, self._base)))

    def _named(self, adapter: Any) -> list[str]:
        ends = tuple(f".{name}" for name in getattr(adapter, "target_parameters", None) or ())
        modules = self._modules if adapter.target_modules else ()
        return [
            *(name for name in modules if name and check_target_module_exists(adapter, name)),
            *(name for name in self._parameters if f".{name}".endswith(ends)),
        ]

    def _permitted_experts(self, adapter: Any) -> Iterator[str]:
        """All but those that `exclude_modules` or `layers_to_transform` rule out."""
        probe = copy.copy(adapter)
        for name in self._mixture.experts:
            module = name if name in self._modules else _owner(name)
            probe.target_modules = {module.rpartition(".")[2]}
            if check_target_module_exists(probe, module):
                yield name

    def _is_idle(self, name: str) -> bool:
        return self._mixture.listed.get(name, name) in self._reach.idle

    def _is_unsupported(self, adapter: Any, name: str) -> bool:
        irregular = self._mixture.listed.get(name, name) in self._reach.irregular
        return irregular or peft_targets.refuses(adapter, self._base, name)

    def _require_possible(
        self, section: AdapterConfig, adapter: Any, chosen: _Selection, parameters: list[str]
    ) -> None:
        problems = []
        unsupported = [name for name, why in chosen.left_out.items() if why == "unsupported"]
        if unsupported and not _is_all_linear(adapter):
            kind = type(self._modules.get(unsupported[0])).__name__
            cause = (
                "PEFT refuses it in this family, whose kernels bypass it"
                if peft_targets.refuses(adapter, self._base, unsupported[0])
                else f"a {kind} is no plain linear layer, so the run would fail or merge wrongly"
            )
            problems.append(
                f"adapter.target_modules: {', '.join(self._counted(unsupported))} cannot be "
                f"adapted: {cause}. Take it out, or leave the key out for the default."
            )
        ends = tuple(f".{name}" for name in section.peft_options.get("target_parameters") or ())
        if section.experts is False and any(f".{one}".endswith(ends) for one in self._experts):
            problems.append(
                "adapter.experts: is false, but adapter.target_parameters names routed experts. "
                "Leave one of the two out."
            )
        fused = ", ".join(self._counted(parameters))
        remedy = (
            "set adapter.experts to false"
            if self._experts.issuperset(parameters)
            else "leave the targets to the default"
        )
        if parameters and not hasattr(adapter, "target_parameters"):
            problems.append(
                f"adapter.experts: this model's experts are fused ({fused}), and PEFT has only "
                f"LoRA for those. Set adapter.type to lora, or {remedy}."
            )
        problems += [
            f"adapter.{key}: PEFT lacks this for targets that are parameters, not modules "
            f"({fused}). Leave it out, or {remedy}."
            for key in _NOT_ON_PARAMETERS
            if parameters and hasattr(adapter, "target_parameters") and getattr(adapter, key)
        ]
        if not (chosen.names or problems):
            named = [*chosen.left_out, *self._in_towers(adapter)]
            routed = "experts" in chosen.left_out.values()
            problems.append(
                "adapter.target_modules: nothing is left to train. "
                + (f"It names only {', '.join(self._counted(named))}, " if named else "")
                + ("which adapter.experts turns off. " if routed else "")
                + ("which no gradient from text reaches. " if named and not routed else "")
                + "Name other modules, or leave the targets to the default."
            )
        if problems:
            raise InputError(*problems)

    def _in_towers(self, adapter: Any) -> Iterator[str]:
        """The towers in which the config names something."""
        for name, tower in towers(self._base).items():
            inner = (own for own, _ in tower.named_modules(prefix=name))
            if _is_all_linear(adapter) or (
                adapter.target_modules
                and any(check_target_module_exists(adapter, own) for own in inner)
            ):
                yield name

    def _described(self, chosen: _Selection) -> Targets:
        experts = not self._experts.isdisjoint(chosen.names)
        left_out = dict(chosen.left_out)
        if not experts:
            left_out |= dict.fromkeys(self._mixture.experts, "experts")
        left_out |= dict.fromkeys(towers(self._base), "tower")
        parts = self._modules | towers(self._base)

        def size(name: str) -> int:
            weights = parts[name].parameters() if name in parts else [self._parameters[name]]
            return sum(weight.numel() for weight in weights)

        groups = {why: [n for n in left_out if left_out[n] == why] for why in get_args(Reason)}
        return Targets(
            adapted=self._counted(chosen.names),
            experts=experts,
            left_out=[
                LeftOut(reason=why, modules=self._counted(names), parameters=sum(map(size, names)))
                for why, names in groups.items()
                if names
            ],
        )

    def _counted(self, names: Iterable[str]) -> dict[str, int]:
        """By their names within a layer."""
        shared = (self._mixture.listed.get(name, name) for name in names)
        return dict(Counter(re.sub(r"^.*?\.\d+\.|\.weight$", "", name) for name in shared))


def apply(targets: Targets, adapter: peft.PeftConfig) -> None:
    """Change the adapter's config in place."""
    for key, value in copy.deepcopy(targets.options).items():
        setattr(adapter, key, set(value) if key == "target_modules" else value)


def _is_default(section: AdapterConfig) -> bool:
    return not any(map(section.peft_options.get, ("target_modules", "target_parameters")))


def _is_all_linear(adapter: Any) -> bool:
    return str(adapter.target_modules).lower() == "all-linear"


def _owner(parameter: str) -> str:
    return parameter.rpartition(".")[0]
