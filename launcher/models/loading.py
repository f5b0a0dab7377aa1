"""The base with its adapter: as a skeleton for the checks, or with weights for an engine."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import peft
import torch
from torch import nn
from transformers import PreTrainedModel

from launcher.artifacts import kinds, quantization
from launcher.artifacts.pinned import PinnedModel
from launcher.compat import bitsandbytes, needless
from launcher.compat.peft import around_each_target
from launcher.compat.peft_targets import rewritten
from launcher.config.schema import Config
from launcher.errors import InputError
from launcher.models import architecture, dropout, purpose, released, shrunken
from launcher.models.adapters import peft_config
from launcher.models.base import load_base
from launcher.models.full import Full
from launcher.models.init_from import InitialAdapter
from launcher.models.mixers import call_projections
from launcher.models.targets import apply, choose_targets
from launcher.models.tokens import add_tokens
from launcher.models.weights import Weights, placeholder, unmap
from launcher.runs.targets import Targets


def skeleton(
    config: Config,
    model: PinnedModel,
    init_from: PinnedModel | None,
    new_token_ids: Sequence[int] = (),
    end_tokens: Sequence[int] = (),
    targets: Targets | None = None,
) -> peft.PeftModel | Full:
    """The model on the meta device, with the same modules and shapes as in training."""
    if quantization.held(config, model):
        bitsandbytes.import_offline()
    adapter = _config(config, model, init_from, targets)
    start = InitialAdapter(init_from, adapter, model.name) if init_from else None
    kind = kinds.kind(config, model)
    with torch.device("meta"):
        base = architecture.build(config, model, architecture.settings(config, model))
        if adapter is None:
            return Full(base, kind, new_token_ids)
        _fit(config, model, base, adapter, start, new_token_ids, end_tokens)
    adapted = _adapt(base, adapter, model, low_cpu_mem_usage=True)
    if start:
        start.require_fit(adapted)
    return adapted


def load(
    config: Config,
    model: PinnedModel,
    init_from: PinnedModel | None,
    new_token_ids: Sequence[int],
    device: torch.device,
    end_tokens: Sequence[int] = (),
    targets: Targets | None = None,
) -> tuple[peft.PeftModel | Full, Weights]:
    """The adapter has its initial values. The base is usable once its weights have been placed."""
    if quantization.held(config, model):
        bitsandbytes.import_offline()
    adapter = _config(config, model, init_from, targets)
    base, weights = load_base(config, model, device)
    for module in base.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    if adapter is None:
        return Full(base, kinds.kind(config, model), new_token_ids), weights
    base.requires_grad_(False)
    start = InitialAdapter(init_from, adapter, model.name) if init_from else None
    _fit(config, model, base, adapter, start, new_token_ids, end_tokens)
    for name, module in base.named_modules():
        if name.endswith(tuple(adapter.modules_to_save or ())):  # PEFT is about to copy these.
            for parameter in module.parameters():
                parameter.data = weights.value(parameter)
    torch.manual_seed(config.train.seed)
    with around_each_target(adapter, partial(_in_float32, adapter, weights)):
        adapted = _adapt(base, adapter, model)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            weights.place(parameter, "cpu", copy=True)
    if start:
        start.load(adapted)
    return adapted, weights


def on_copy(
    config: Config,
    model: PinnedModel,
    init_from: PinnedModel | None,
    targets: Targets,
    copy: PreTrainedModel,
) -> peft.PeftModel:
    """A shrunken copy with the run's adapter, less the rows of tokens, which it may lack."""
    adapter = _config(config, model, init_from, targets)
    assert adapter
    _fit(config, model, copy, adapter, None, (), ())
    if hasattr(adapter, "trainable_token_indices"):
        adapter.trainable_token_indices = None
    return _adapt(copy, adapter, model)


def _config(
    config: Config, model: PinnedModel, init_from: PinnedModel | None, targets: Targets | None
) -> peft.PeftConfig | None:
    """Without a plan's `targets`, they are chosen here, as the checks would."""
    if config.full:
        return None
    adapter = peft_config(config, init_from)
    if not (targets or init_from):
        with torch.device("meta"):
            base = architecture.build(config, model, architecture.settings(config, model))
        targets = choose_targets(config, model, None, base, shrunken.build(config, model))
    if targets:
        apply(targets, adapter)
    return adapter


def _fit(
    config: Config,
    model: PinnedModel,
    base: PreTrainedModel,
    adapter: peft.PeftConfig,
    start: InitialAdapter | None,
    new_token_ids: Sequence[int],
    end_tokens: Sequence[int],
) -> None:
    """Make the base and the adapter's config suit the task and the tokenizer."""
    released.translate(adapter, base)
    purpose.fit(adapter, base, kinds.kind(config, model), bool(start))
    if start:
        start.restore_embeddings(base)
    asked = len(set(config.model.new_tokens))
    add_tokens(base, adapter, new_token_ids[:asked], new_token_ids[asked:], bool(start))
    if end_tokens:
        add_tokens(base, adapter, end_tokens, [], extend=True)


@contextmanager
def _in_float32(adapter: peft.PeftConfig, weights: Weights, target: nn.Module) -> Iterator[None]:
    """Without this, PEFT rounds an adapter's initial values to the dtype of the base's file."""
    reads_weights = getattr(adapter, "use_dora", False)
    stored = {p: p.data for p in target.parameters()}
    for parameter, data in stored.items():
        if reads_weights:
            value = weights.value(parameter)
            parameter.data = value.float() if value.is_floating_point() else value
        elif data.is_floating_point():
            parameter.data = placeholder(data, torch.float32)
    yield
    for parameter, data in stored.items():
        parameter.data = data
        if reads_weights or not data.is_floating_point():
            unmap(data)


def _adapt(
    base: PreTrainedModel, adapter: peft.PeftConfig, model: PinnedModel, **options: Any
) -> peft.PeftModel:
    try:
        # PEFT shortens a long list to names that it would take for experts when it loads them.
        named = rewritten(adapter, base).target_modules
        with needless.without_bitsandbytes():
            adapted = peft.get_peft_model(base, adapter, **options)
    except (TypeError, ValueError) as error:
        raise InputError(f"adapter: PEFT cannot put this on {model.name}: {error}") from error
    purpose.freeze_offset(adapted, adapter.task_type)
    call_projections(base)
    dropout.install(adapted)
    stored = adapted.active_peft_config
    if named and not getattr(stored, "ensure_weight_tying", False):
        stored.target_modules = named
    stored.base_model_name_or_path, stored.revision = model.name, model.revision
    return adapted
