"""The base with its adapter: as a skeleton for the checks, or with weights for an engine."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import peft
import torch
from torch import nn
from transformers import PreTrainedModel

from launcher.artifacts import kinds
from launcher.artifacts.pinned import PinnedModel
from launcher.compat import bitsandbytes
from launcher.compat.peft import around_each_target
from launcher.config.schema import Config
from launcher.errors import InputError
from launcher.models import architecture, purpose
from launcher.models.adapters import peft_config
from launcher.models.base import load_base
from launcher.models.full import Full
from launcher.models.init_from import InitialAdapter
from launcher.models.tokens import add_tokens
from launcher.models.weights import Weights, placeholder, unmap


def skeleton(
    config: Config,
    model: PinnedModel,
    init_from: PinnedModel | None,
    new_token_ids: Sequence[int] = (),
    end_tokens: Sequence[int] = (),
) -> peft.PeftModel | Full:
    """The model on the meta device, with the same modules and shapes as in training."""
    bitsandbytes.import_offline()
    adapter = None if config.full else peft_config(config, init_from)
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
) -> tuple[peft.PeftModel | Full, Weights]:
    """The adapter has its initial values. The base is usable once its weights have been placed."""
    bitsandbytes.import_offline()
    adapter = None if config.full else peft_config(config, init_from)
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
    with around_each_target(adapter, partial(_in_float32, adapter)):
        adapted = _adapt(base, adapter, model)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            weights.place(parameter, "cpu", copy=True)
    if start:
        start.load(adapted)
    return adapted, weights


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
    purpose.fit(adapter, base, kinds.kind(config, model), bool(start))
    if start:
        start.restore_embeddings(base)
    asked = len(set(config.model.new_tokens))
    add_tokens(base, adapter, new_token_ids[:asked], new_token_ids[asked:], bool(start))
    if end_tokens:
        add_tokens(base, adapter, end_tokens, [], extend=True)


@contextmanager
def _in_float32(adapter: peft.PeftConfig, target: nn.Module) -> Iterator[None]:
    """Without this, PEFT rounds an adapter's initial values to the dtype of the base's file."""
    reads_weights = getattr(adapter, "use_dora", False)
    stored = {p: p.data for p in target.parameters() if p.is_floating_point()}
    for parameter, data in stored.items():
        parameter.data = data.float() if reads_weights else placeholder(data, torch.float32)
    yield
    for parameter, data in stored.items():
        parameter.data = data
        unmap(data)


def _adapt(
    base: PreTrainedModel, adapter: peft.PeftConfig, model: PinnedModel, **options: Any
) -> peft.PeftModel:
    # Some routers pass for linear layers but return several tensors, on which PEFT would crash.
    routers = {
        name.rpartition(".")[2]
        for name, module in base.named_modules()
        if isinstance(module, nn.Linear) and type(module).__name__.endswith("Router")
    }
    if routers and adapter.target_modules == "all-linear":
        adapter.exclude_modules = getattr(adapter, "exclude_modules", None) or routers
    try:
        adapted = peft.get_peft_model(base, adapter, **options)
    except (TypeError, ValueError) as error:
        raise InputError(f"adapter: PEFT cannot put this on {model.name}: {error}") from error
    purpose.freeze_offset(adapted, adapter.task_type)
    stored = adapted.active_peft_config
    stored.base_model_name_or_path, stored.revision = model.name, model.revision
    return adapted
