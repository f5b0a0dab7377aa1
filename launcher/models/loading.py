"""The base with its adapter: as a skeleton for the checks, or with weights for an engine."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import peft
import torch
from torch import nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    BitsAndBytesConfig,
    PreTrainedConfig,
    PreTrainedModel,
)

from launcher.config.schema import Config
from launcher.errors import InputError
from launcher.models.adapters import peft_config
from launcher.models.tokens import add_tokens
from launcher.runs.plan import PinnedModel

_RANDOM = re.compile(r"dropout|pdrop|layerdrop|drop_path|jitter")


def skeleton(
    config: Config,
    model: PinnedModel,
    init_from: PinnedModel | None,
    new_token_ids: Sequence[int] = (),
) -> peft.PeftModel:
    """The model on the meta device, with the same modules and shapes as in training."""
    adapter = peft_config(config, init_from)
    with torch.device("meta"):
        base = AutoModelForCausalLM.from_config(
            _architecture(config, model), trust_remote_code=config.model.trust_remote_code
        )
        add_tokens(base, adapter, new_token_ids)
        return _adapt(base, adapter, model)


def _architecture(config: Config, model: PinnedModel) -> PreTrainedConfig:
    """The model's config, without dropout or other noise."""
    architecture = AutoConfig.from_pretrained(
        model.path, trust_remote_code=config.model.trust_remote_code, local_files_only=True
    )
    for part in (architecture, architecture.get_text_config()):
        for key, value in vars(part).items():
            if isinstance(value, float) and _RANDOM.search(key):
                setattr(part, key, 0.0)
    return architecture


def _adapt(base: PreTrainedModel, adapter: peft.PeftConfig, model: PinnedModel) -> peft.PeftModel:
    try:
        adapted = peft.get_peft_model(base, adapter)
    except (TypeError, ValueError) as error:
        raise InputError(f"adapter: PEFT cannot put this on {model.name}: {error}") from error
    stored = adapted.active_peft_config
    stored.base_model_name_or_path, stored.revision = model.name, model.revision
    return adapted
