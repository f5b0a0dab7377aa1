"""The `adapter:` section as a PEFT config, or the reasons why it cannot be one."""

import copy
import dataclasses
import json
from collections.abc import Iterator
from typing import Any, get_type_hints

import peft
import torch
from peft.tuners.lora import LoraLayer
from pydantic import TypeAdapter, ValidationError
from torch import nn

from launcher import manifest
from launcher.artifacts import kinds
from launcher.artifacts.pinned import PinnedModel
from launcher.compat.boft import do_without_extension
from launcher.config import hints
from launcher.config.schema import AdapterConfig, Config
from launcher.config.sweep import advice_for_list
from launcher.errors import InputError
from launcher.models.weights import Weights

_CLASSES = {
    "lora": peft.LoraConfig,
    "oft": peft.OFTConfig,
    "boft": peft.BOFTConfig,
    "hra": peft.HRAConfig,
    "road": peft.RoadConfig,
}
_BOOKKEEPING = {field.name for field in dataclasses.fields(peft.PeftConfig)} | {"runtime_config"}

_ALTERS_BASE = "it rewrites the base's weights, so the adapter would be wrong for the original base"
_NEEDS_DATA = "it needs a pass over the data of its own, whose result would depend on the ranks"
_NOT_MERGEABLE = "such an adapter cannot be merged into its base"
_REFUSED = {
    **dict.fromkeys(
        ["loftq_config", "corda_config", "astra_config", "lora_ga_config", "kasa_config"],
        _ALTERS_BASE,
    ),
    **dict.fromkeys(["eva_config", "velora_config"], _NEEDS_DATA),
    **dict.fromkeys(
        ["alora_invocation_tokens", "arrow_config", "layer_replication"], _NOT_MERGEABLE
    ),
    "monteclora_config": "it draws random numbers in every forward pass",
    "megatron_config": "no engine here is Megatron",
    "use_qalora": "it is made for GPTQ models",
    "coft": "it changes weights inside the forward pass, which sharded engines would undo",
}
_PLAIN_INITS = (True, False, "gaussian", "orthogonal")
_BASE_ALTERING_INITS = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
_POSITIVE = ("r", "lora_alpha", "group_size")
_TARGETING = (
    "target_modules",
    "target_parameters",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
)


def peft_config(config: Config, init_from: PinnedModel | None) -> peft.PeftConfig:
    """A fresh object on each call, because PEFT writes into it."""
    adapter = _from_initial(config, init_from) if init_from else _from_options(config)
    if isinstance(adapter, peft.BOFTConfig):
        do_without_extension()
    return adapter


def _from_options(config: Config) -> peft.PeftConfig:
    kind = config.adapter.type
    options = _checked(kind, config.adapter.peft_options)
    defaults: dict[str, Any] = {"task_type": "CAUSAL_LM"}
    if not options.get("target_parameters"):
        defaults["target_modules"] = "all-linear"
    if kind == "lora":
        defaults |= {"r": 16, "lora_alpha": 32}
    # PEFT wants either the number of blocks or their size, and has a default for the size.
    if kind == "oft" and options.get("r"):
        defaults["oft_block_size"] = 0
    if kind == "boft" and options.get("boft_block_num"):
        defaults["boft_block_size"] = 0
    try:
        return _CLASSES[kind](**defaults | options)
    except (TypeError, ValueError) as error:
        raise InputError(f"adapter: {error}") from error


def with_own_targets(config: Config, stored: peft.PeftConfig) -> peft.PeftConfig | None:
    """A starting adapter's config with the targets that the run names, if it names any."""
    given = {key: one for key, one in config.adapter.peft_options.items() if key in _TARGETING}
    if given in ({}, {"target_modules": "all-linear"}):
        return None
    own = copy.deepcopy(stored)
    unset = {key: None for key in _TARGETING if hasattr(own, key)}
    default = {} if given.get("target_parameters") else {"target_modules": "all-linear"}
    vars(own).update(unset | default | given)
    return own


def _checked(kind: str, options: dict[str, Any]) -> dict[str, Any]:
    types = get_type_hints(_CLASSES[kind])
    known = {field.name for field in dataclasses.fields(_CLASSES[kind])} - _BOOKKEEPING
    checked, problems = {}, []
    for key, value in options.items():
        if key == "task_type" and value in tuple(kinds.CLASSES):  # The task decides.
            continue
        if key in _BOOKKEEPING:
            problems.append(f"adapter.{key}: the launcher sets this itself. Leave it out.")
        elif key not in known:
            _, hint = hints.for_key(key, "adapter", [*known, *AdapterConfig.model_fields])
            problems.append(f"adapter.{key}: unknown key for a {kind} adapter.{hint}")
        elif reason := _refusal(key, value):
            problems.append(f"adapter.{key}: {value!r} is refused: {reason}. Leave it out.")
        else:
            try:
                checked[key] = _value(kind, key, value, types[key])
            except ValueError as error:
                several = isinstance(value, list) and "list" not in str(types[key]).lower()
                advice = advice_for_list(f"adapter.{key}") if several else ""
                problems.append(f"adapter.{key}: {value!r} {error}.{advice}")
    if problems:
        raise InputError(*problems)
    return checked


def _refusal(key: str, value: Any) -> str | None:
    if key == "init_lora_weights" and value not in _PLAIN_INITS:
        if str(value).lower().startswith(_BASE_ALTERING_INITS):
            return _ALTERS_BASE
        return 'the choices are true, false, "gaussian" and "orthogonal"'
    if key == "boft_n_butterfly_factor" and value != 1:
        return "it needs PEFT's CUDA extension, which a merge on a CPU cannot use"
    return _REFUSED.get(key) if value else None


def _value(kind: str, key: str, value: Any, hint: Any) -> Any:
    if key == "lora_alpha":
        hint = int | float  # PEFT says int, and works with either.
    if key in ("rank_pattern", "alpha_pattern"):
        hint = dict[str, int] if key == "rank_pattern" else dict[str, int | float]
    try:
        value = TypeAdapter(hint).validate_python(value)
    except ValidationError as error:
        raise ValueError(f"is not valid: {error.errors()[0]['msg'].lower()}") from None
    if key in _POSITIVE and value <= 0 and (kind, key, value) != ("oft", "r", 0):
        raise ValueError("must be above 0")
    if key.endswith("dropout") and not 0 <= value < 1:
        raise ValueError("must be at least 0 and below 1")
    return value


def _from_initial(config: Config, init_from: PinnedModel) -> peft.PeftConfig:
    where = f"adapter.init_from: {init_from.name}"
    try:
        stored = peft.PeftConfig.from_pretrained(str(init_from.path))
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{where} has no usable adapter_config.json: {error}") from error
    kind = next((name for name, known in _CLASSES.items() if type(stored) is known), None)
    if kind is None:
        raise InputError(
            f"{where} is a {stored.peft_type.value} adapter, which is not trained here."
        )
    # A stored config names the default type too, so only another type is a contradiction.
    if config.adapter.type not in ("lora", kind):
        raise InputError(f"adapter.type: {init_from.name} is a {kind} adapter. Leave the key out.")
    if getattr(stored, "init_lora_weights", None) == "eva":  # Its work is done.
        stored.init_lora_weights, stored.eva_config = True, None
    problems = [
        f"{where} has {key} set to {value!r}, which is refused: {reason}."
        for key, value in stored.to_dict().items()
        if (reason := _refusal(key, value))
    ]
    # The stored config may say in other words what its own run asked for.
    written = manifest.read(init_from.path)
    asked = json.loads(written.about.get("asked", "{}")) if written else {}
    options = {k: v for k, v in config.adapter.peft_options.items() if asked.get(k, ...) != v}
    problems += _changes(_checked(kind, options), stored, init_from.name)
    if problems:
        raise InputError(*problems)
    stored.inference_mode, stored.task_type = False, "CAUSAL_LM"
    stored.base_model_name_or_path = stored.revision = None
    return stored


def _changes(options: dict[str, Any], stored: peft.PeftConfig, name: str) -> Iterator[str]:
    for key, value in options.items():
        if key in _TARGETING:
            continue  # They are compared by what they select, once the base is known.
        ours, theirs = (
            sorted(one) if isinstance(one, list | set) else one
            for one in (value, getattr(stored, key))
        )
        if ours != theirs:
            yield (
                f"adapter.{key}: {value!r} differs from the {theirs!r} of {name}. "
                "Leave the key out: an adapter keeps its settings."
            )


def freeze_random_factor(model: nn.Module, weights: Weights) -> None:
    """That is A, except on an embedding, where PEFT starts A at zero and draws B."""
    for layer in model.modules():
        if isinstance(layer, LoraLayer):
            for parameter in [*layer.lora_A.parameters(), *layer.lora_embedding_B.values()]:
                parameter.requires_grad_(False)
                weights.dtypes[parameter] = torch.float32  # Or it would be rounded like the base.
