"""Which class a base is built as, and with what settings."""

import re
from typing import Any

import transformers
from transformers import AutoConfig, GenerationMixin, PreTrainedConfig, PreTrainedModel

from launcher.artifacts import kinds
from launcher.artifacts.pinned import PinnedModel
from launcher.compat.transformers import from_config
from launcher.config.schema import Config
from launcher.errors import InputError
from launcher.models import purpose
from launcher.models.towers import without_towers

_RANDOM = re.compile(r"dropout|pdrop|layerdrop|drop_path")
_MAPPINGS = {
    "CAUSAL_LM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "FEATURE_EXTRACTION": "MODEL_MAPPING",
    "SEQ_CLS": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
}
_MULTIMODAL = {
    "AutoModelForImageTextToText": "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
    "AutoModelForMultimodalLM": "MODEL_FOR_MULTIMODAL_LM_MAPPING",
    "AutoModelForSeq2SeqLM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
}
"""The Auto classes that write text from other inputs too. Some audio models have only the last."""


def settings(config: Config, model: PinnedModel) -> PreTrainedConfig:
    """The model's config, without dropout. Router jitter stays: some models need it to route."""
    architecture = AutoConfig.from_pretrained(
        model.path, trust_remote_code=config.model.trust_remote_code, local_files_only=True
    )
    if model.head:
        architecture.update(model.head.settings)
        architecture.get_text_config().pad_token_id = model.head.pad_token_id
    elif kinds.kind(config, model) == "SEQ_CLS":
        architecture.num_labels, architecture.problem_type = 1, None
    for part in (architecture, architecture.get_text_config()):
        for key, value in vars(part).items():
            if isinstance(value, float) and _RANDOM.search(key):
                setattr(part, key, 0.0)
    return architecture


def model_class(config: Config, model: PinnedModel) -> Any:
    """It has `from_pretrained`, which neither reads nor allocates a multimodal model's towers."""
    return _class(config, model, settings(config, model))


def build(config: Config, model: PinnedModel, architecture: PreTrainedConfig) -> PreTrainedModel:
    """Without towers, on torch's default device. The weights are random unless that is meta."""
    chosen = _class(config, model, architecture)
    if issubclass(chosen, PreTrainedModel):
        return from_config(chosen, architecture, architecture.dtype)
    return chosen.from_config(architecture, trust_remote_code=config.model.trust_remote_code)


def _class(config: Config, model: PinnedModel, architecture: PreTrainedConfig) -> Any:
    """An Auto class where there are no towers to leave out, or where the code is the model's."""
    kind = kinds.kind(config, model)
    auto = purpose.auto_class(kind)
    remote = getattr(architecture, "auto_map", {}) if config.model.trust_remote_code else {}
    for name in [auto.__name__, *(_MULTIMODAL if kind == "CAUSAL_LM" else ())]:
        if name in remote:
            return getattr(transformers, name)
    if kind == "CAUSAL_LM":
        released = _generating_class(architecture)
    else:
        released = _mapped(_MAPPINGS[kind], architecture) if architecture.sub_configs else None
    if kind == "FEATURE_EXTRACTION" and released and issubclass(released, GenerationMixin):
        raise InputError(
            f"AutoModel loads {model.name} with its head, so it gives logits and no hidden states "
            "to pool. Use another base, or task.type reranker."
        )
    if released is None:
        return auto
    return without_towers(released) if architecture.sub_configs else released


def _generating_class(architecture: PreTrainedConfig) -> Any:
    """The one that config.json names. AutoModelForCausalLM may give a part of it, or nothing."""
    causal = _mapped(_MAPPINGS["CAUSAL_LM"], architecture)
    if architecture.is_encoder_decoder or (causal and not architecture.sub_configs):
        return None
    names = architecture.architectures or []
    text_only = [getattr(transformers, name, None) for name in names if name.endswith("CausalLM")]
    if any(one and one.config_class is not type(architecture) for one in text_only):
        return None  # The language model was saved alone, with the config of the whole.
    known = [_mapped(mapping, architecture) for mapping in _MULTIMODAL.values()]
    found = [one for one in [*known, causal, *text_only] if one and one.can_generate()]
    found = [one for one in found if issubclass(one, GenerationMixin)]
    return next((one for one in found if one.__name__ in names), found[0] if found else None)


def _mapped(mapping: str, architecture: PreTrainedConfig) -> Any:
    """The class for this very config, not for a part of it."""
    found = getattr(transformers, mapping).get(type(architecture), None)
    parts = architecture.sub_configs.values()
    return (
        found
        if isinstance(found, type) and getattr(found, "config_class", None) not in parts
        else None
    )
