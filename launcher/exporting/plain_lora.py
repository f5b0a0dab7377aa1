"""Whether an adapter is what servers load: two factors on linear layers, and nothing else."""

import re
from collections.abc import Iterable
from typing import Any

from launcher.config.export import ExportConfig
from launcher.errors import InputError

VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
"""What its --max-lora-rank may be."""
_FEATURES = {
    "use_dora": "uses DoRA",
    "lora_bias": "trains biases",
    "modules_to_save": "trains whole modules",
    "trainable_token_indices": "trains the embeddings of tokens",
    "target_parameters": "adapts fused experts",
    "use_bdlora": "has block-diagonal factors",
}
_FACTOR = re.compile(r".*\.lora_[AB]\.weight")
_VOCABULARY = re.compile(r"(^|\.)(lm_head|embed_\w+|wte|word_embeddings)(\.|$)")


def require(settings: ExportConfig, adapter: dict[str, Any] | None, keys: Iterable[str]) -> None:
    """`adapter` is its PEFT config, and `keys` are those of its weights file."""
    if not (why := _obstacle(settings, adapter, list(keys))):
        return
    if settings.format == "vllm":
        server, advice = "vLLM", "Serve the merged model: `vllm serve RUN/merged`, or RUN/model."
    else:
        server, advice = "llama.cpp", "Export the merged model, by leaving `adapter` out."
    raise InputError(f"export: this run {why}, which {server} cannot load as an adapter. {advice}")


def _obstacle(
    settings: ExportConfig, adapter: dict[str, Any] | None, keys: list[str]
) -> str | None:
    if not adapter:
        return "has a whole model and no adapter"
    if (kind := getattr(adapter["peft_type"], "value", adapter["peft_type"])) != "LORA":
        return f"trains {kind} and no LoRA"
    if feature := next((text for key, text in _FEATURES.items() if adapter.get(key)), None):
        return feature
    if any(map(_VOCABULARY.search, keys)):
        return "adapts the embeddings or the head"
    if other := next((key for key in keys if not _FACTOR.fullmatch(key)), None):
        return f"trains {'.'.join(other.split('.')[-2:])}"
    rank = max([adapter["r"], *(adapter.get("rank_pattern") or {}).values()])
    return f"has the rank {rank}" if settings.format == "vllm" and rank > VLLM_RANKS[-1] else None
