"""The checks that need torch: the adapter on the model's skeleton, which holds no weights."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from transformers import AutoTokenizer

from launcher.artifacts import kinds
from launcher.artifacts.files import read_settings
from launcher.artifacts.pinned import PinnedModel
from launcher.checks.size import model_size
from launcher.config.schema import Config
from launcher.errors import InputError, did_you_mean
from launcher.models import architecture, released
from launcher.models.adapters import peft_config
from launcher.models.loading import skeleton
from launcher.models.mixture import mixture_of
from launcher.models.towers import towers
from launcher.runs.size import ModelSize
from launcher.runs.targets import Targets

_FUSED_EXPERTS = {"gate_proj", "up_proj", "down_proj", "w1", "w2", "w3"}
"""PEFT finds these in the fused tensors that transformers makes of a checkpoint's experts."""


def checked_base(
    config: Config, model: PinnedModel, init_from: PinnedModel | None, older: bool
) -> Any:
    """Its skeleton, if it suits the task and has all that the adapter's keys name."""
    adapter = None if config.full else peft_config(config, init_from)
    base = _base(config, model)
    # transformers gives BERT a causal head, under which each token would see the next one.
    if kinds.kind(config, model) == "CAUSAL_LM" and kinds.is_encoder(read_settings(model.path)):
        raise InputError(kinds.encoder_refusal(model))
    if adapter and not init_from:
        released.translate(adapter, base)
        if problems := list(_unmatched(adapter, base, older)):
            raise InputError(*problems)
    return base


def adapted_skeleton(
    config: Config,
    model: PinnedModel,
    init_from: PinnedModel | None,
    new_token_ids: Sequence[int],
    end_tokens: Sequence[int] = (),
    targets: Targets | None = None,
) -> tuple[Any, ModelSize]:
    base = _base(config, model)
    adapted = skeleton(config, model, init_from, new_token_ids, end_tokens, targets)
    if init_from:
        _require_every_token(config, model, init_from, base, adapted)
    return adapted, model_size(base, adapted)


def _base(config: Config, model: PinnedModel) -> Any:
    kind = kinds.kind(config, model)
    try:
        with torch.device("meta"):
            return architecture.build(config, model, architecture.settings(config, model))
    except Exception as error:  # A model's own code may raise anything.
        cause = " ".join(str(error).split("\n\n")[0].split())[:300]
        if "trust_remote_code" in str(error):
            raise InputError(
                f"model.trust_remote_code: {model.name} runs only with its own Python code. "
                "If you trust that code, set this to true."
            ) from None
        raise InputError(
            f"model.name: transformers cannot build {model.name} as {kinds.NAMES[kind]}: {cause}"
        ) from None


def _unmatched(adapter: Any, base: Any, older: bool) -> Iterator[str]:
    """PEFT objects only when no name at all matches, so one typo would train fewer layers."""
    text = [name for name, _ in base.named_modules()]
    removed = towers(base).items()
    modules = text + [name for path, one in removed for name, _ in one.named_modules(prefix=path)]
    parameters = dict(base.named_parameters(remove_duplicate=False))
    fused = bool(mixture_of(base).fused)
    layers = {
        name.split(".")[-2]
        for name, weight in parameters.items()
        if weight.ndim > 1 and "." in name
    }
    known = f" This model's layers: {', '.join(sorted(layers))}."

    for key in ("target_modules", "modules_to_save", "exclude_modules", "target_parameters"):
        wanted = getattr(adapter, key, None) or []
        names = list(parameters) if key == "target_parameters" else modules
        if isinstance(wanted, str):
            if wanted.lower() != "all-linear" and not _matches(wanted, names):
                yield (
                    f'adapter.{key}: "{wanted}" matches nothing. Text is a regular expression for '
                    f"a module's whole name; give names as a list, such as [a, b].{known}"
                    + did_you_mean(wanted, ["all-linear"])
                )
            continue
        for name in sorted(wanted):
            if fused and key == "target_modules" and name in _FUSED_EXPERTS:
                continue
            pattern = rf"(.*\.)?{re.escape(name)}"
            if not _matches(pattern, names):
                hint = did_you_mean(name, layers) + known
                if name == "all-linear":
                    hint = " Write all-linear by itself, not in a list."
                yield f'adapter.{key}: "{name}" matches nothing.{hint}'
            elif key == "modules_to_save" and not (older or _matches(pattern, text)):
                yield (
                    f'adapter.{key}: "{name}" is only in a tower, which text never reaches, '
                    "so it would not learn. Take it out."
                )
    for key in ("rank_pattern", "alpha_pattern"):
        for pattern in getattr(adapter, key, None) or {}:
            if not _matches(rf"(.*\.)?({pattern})", [*modules, *parameters]):
                yield f'adapter.{key}: "{pattern}" matches nothing.{did_you_mean(pattern, layers)}'


def _matches(pattern: str, names: Sequence[str]) -> bool:
    try:
        return any(map(re.compile(pattern).fullmatch, names))
    except re.error:
        return False


def _require_every_token(
    config: Config, model: PinnedModel, init_from: PinnedModel, base: Any, adapted: Any
) -> None:
    """An adapter may have cut off the base's spare rows, but no others."""
    own, left = (len(one.get_input_embeddings().weight) for one in (base, adapted))
    if left >= own:
        return
    trusted = config.model.trust_remote_code
    tokens = len(AutoTokenizer.from_pretrained(model.path, trust_remote_code=trusted))
    if left < tokens:
        raise InputError(
            f"adapter.init_from: {init_from.name} does not fit {model.name}: it has rows for "
            f"{left:,} tokens, and the model has {tokens:,}. Name the base that it was trained on."
        )
