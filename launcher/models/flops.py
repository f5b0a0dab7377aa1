"""A model's FLOPs, from the shapes of its weights. A skeleton will do."""

import re
from collections import Counter, defaultdict
from typing import Any

from torch import nn

from launcher.models.mixture import mixture_of
from launcher.models.towers import is_inside, towers
from launcher.sizing.flops import ModelFlops

_NO_PRODUCT = re.compile("original_module|lora_embedding|trainable_tokens|token_adapter")
"""PEFT's unused copy of a module, and what it adds to rows of an embedding."""
_ACTIVE_EXPERTS = re.compile(r"experts_per_tok(en)?$|top_k_experts$|^moe_(top_?)?k$")
_ATTENDS = re.compile("attention|hybrid")


def model_flops(model: Any) -> ModelFlops:
    """A weight takes two FLOPs forward, two for its input's gradient, and two if it is trained."""
    base = model.get_base_model()
    config, head = base.config.get_text_config(), base.get_output_embeddings()
    in_head, left_out = set(head.modules() if head else ()), list(towers(base))
    shares = _expert_shares(base, config)
    per_token = per_label = 0.0
    for name, module in base.named_modules():
        if isinstance(module, nn.Embedding) or is_inside(name, left_out):
            continue
        if _NO_PRODUCT.search(name) and module not in in_head:
            continue
        flops = sum(
            _values(module, weight) * (6 if weight.requires_grad else 4)
            for weight in module.parameters(recurse=False)
            if weight.ndim > 1
        )
        if module not in in_head:
            per_token += flops * _share(name, shares)
        elif "original_module" not in name:
            per_label += flops
    causal = [one.is_causal for one in base.modules() if hasattr(one, "is_causal")]
    return ModelFlops(
        per_token=per_token,
        per_label=per_label,
        per_pair=_attention(config),
        causal=any(causal) or not causal,
        mixture=bool(shares),
    )


def _values(module: Any, weight: nn.Parameter) -> int:
    """A quantized layer's weight is packed."""
    linear = isinstance(module, nn.Linear)
    return module.in_features * module.out_features if linear else weight.numel()


def _expert_shares(base: Any, config: Any) -> dict[str, float]:
    """For each module of routed experts, the share of tokens that pass through one expert."""
    mixture = mixture_of(base)
    counts = {name.rpartition(".")[0]: len(base.get_parameter(name)) for name in mixture.fused}
    siblings = Counter(mixture.listed.values())
    counts |= {name: siblings[shared] for name, shared in mixture.listed.items()}
    if not counts:
        return {}
    layer = _layer_configs(config)[-1]
    settings = vars(layer) | vars(getattr(layer, "ffn_config", layer))
    stated = (n for key, n in settings.items() if _ACTIVE_EXPERTS.search(key))
    active = getattr(layer, "num_experts_per_tok", None) or next(filter(None, stated), 1)
    active = max(active) if isinstance(active, list) else active
    # Their adapters lie beside what PEFT calls the base layer.
    return {name.partition(".base_layer")[0]: min(active / n, 1) for name, n in counts.items()}


def _share(name: str, shares: dict[str, float]) -> float:
    while name and name not in shares:
        name = name.rpartition(".")[0]
    return shares.get(name, 1)


def _attention_width(config: Any) -> int:
    """Of all heads' queries and values together."""

    def setting(name: str) -> int:
        value = getattr(config, name, None) or 0
        return max(value) if isinstance(value, list) else value

    if not (heads := setting("num_attention_heads")):
        return 0
    width = setting("qk_head_dim") or setting("head_dim") or setting("hidden_size") // heads
    return heads * (width + (setting("v_head_dim") or width))


def _attention(config: Any) -> dict[int | None, float]:
    kinds = getattr(config, "layer_types", None) or []
    per_pair: dict[int | None, float] = defaultdict(float)
    for number, layer in enumerate(_layer_configs(config)):
        kind = kinds[number] if number < len(kinds) else None
        if kind is None or (_ATTENDS.search(kind) and kind != "linear_attention"):
            slides = kind is None or "sliding" in kind
            window = getattr(layer, "sliding_window", None) if slides else None
            per_pair[window] += 6 * _attention_width(layer)
    return dict(per_pair)


def _layer_configs(config: Any) -> list[Any]:
    """Where layers differ in a setting, as Gemma 4's do, the model's config refuses to give it."""
    if getattr(config, "is_heterogeneous", False):
        return list(config.per_layer_config)
    return [config] * getattr(config, "num_hidden_layers", 0)
