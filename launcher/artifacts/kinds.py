"""As what a task needs its base, going by the base's config.json. No torch is imported here."""

from typing import Any

from launcher.artifacts.files import read_settings
from launcher.artifacts.pinned import PinnedModel
from launcher.artifacts.settings import of_text, token_ids
from launcher.compat.transformers import has_masked_lm
from launcher.config.schema import Config
from launcher.config.task import ModelKind as Kind
from launcher.config.task_types import BUILT_IN

CLASSES: dict[Kind, str] = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "FEATURE_EXTRACTION": "AutoModel",
    "SEQ_CLS": "AutoModelForSequenceClassification",
}
NAMES: dict[Kind, str] = {
    "CAUSAL_LM": "a causal language model",
    "FEATURE_EXTRACTION": "an embedding model",
    "SEQ_CLS": "a classifier",
}

_POSITIONS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
_COUNT_FROM_PADDING = ("roberta", "camembert", "mpnet", "longformer")


def kind(config: Config, model: PinnedModel) -> Kind:
    return config.task.model_kind(model)


def is_encoder(settings: dict[str, Any]) -> bool:
    known = has_masked_lm(settings.get("model_type"))
    masked = known or any("MaskedLM" in name for name in settings.get("auto_map") or ())
    return masked and not settings.get("is_decoder")


def encoder_refusal(model: PinnedModel) -> str:
    tasks = " or ".join(name for name, spec in BUILT_IN.items() if spec.takes_encoder_models)
    return (
        f"model.name: {model.name} is an encoder, not a causal language model. It can be trained "
        f"with task.type {tasks}."
    )


def first_position(settings: dict[str, Any]) -> int:
    """RoBERTa and its kin count on from the id of the padding token."""
    offset = any(name in settings.get("model_type", "") for name in _COUNT_FROM_PADDING)
    return int(settings.get("pad_token_id", 1)) + 1 if offset else 0


def positions(settings: dict[str, Any]) -> int | None:
    """The most tokens that the model takes, if it says so."""
    settings = of_text(settings)
    count = next(filter(None, map(settings.get, _POSITIONS)), 0)
    rope = settings.get("rope_parameters") or settings.get("rope_scaling") or {}
    if count and rope.get("factor"):
        unscaled = rope.get("original_max_position_embeddings") or count
        count = max(count, round(unscaled * rope["factor"]))
    return count - first_position(settings) if count > 0 else None


def max_length(config: Config, model: PinnedModel) -> int:
    """The most tokens in an example. A model such as Mamba has no bound of its own."""
    bounds = (config.data.max_length, positions(read_settings(model.path)))
    return min(filter(None, bounds), default=2**31 - 1)


def pad_token(model: PinnedModel) -> int:
    """A decoder that has none needs one to be a classifier."""
    settings = read_settings(model.path)
    keys = ("pad_token_id", "eos_token_id")
    named = token_ids(*(one.get(key) for key in keys for one in (of_text(settings), settings)))
    return next((token for token in named if token >= 0), 0)


def saved_as(settings: dict[str, Any], ending: str) -> bool:
    return any(name.endswith(ending) for name in settings.get("architectures") or ())
