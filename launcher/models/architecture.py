"""Which class a base is built as, and with what settings."""

import re
from typing import Any

from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel

from launcher.artifacts import kinds
from launcher.artifacts.pinned import PinnedModel
from launcher.config.schema import Config
from launcher.models import purpose

_RANDOM = re.compile(r"dropout|pdrop|layerdrop|drop_path")


def settings(config: Config, model: PinnedModel) -> PreTrainedConfig:
    """The model's config, without dropout. Router jitter stays: some models need it to route."""
    architecture = AutoConfig.from_pretrained(
        model.path, trust_remote_code=config.model.trust_remote_code, local_files_only=True
    )
    if kinds.kind(config, model) == "SEQ_CLS":
        architecture.num_labels, architecture.problem_type = 1, None
    for part in (architecture, architecture.get_text_config()):
        for key, value in vars(part).items():
            if isinstance(value, float) and _RANDOM.search(key):
                setattr(part, key, 0.0)
    return architecture


def model_class(config: Config, model: PinnedModel) -> Any:
    """It has `from_pretrained`."""
    return purpose.auto_class(kinds.kind(config, model))


def build(config: Config, model: PinnedModel, architecture: PreTrainedConfig) -> PreTrainedModel:
    """On torch's default device, with random weights unless that is the meta device."""
    trusted = config.model.trust_remote_code
    return model_class(config, model).from_config(architecture, trust_remote_code=trusted)
