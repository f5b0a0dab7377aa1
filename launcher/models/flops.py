"""A model's FLOPs, from the shapes of its weights. A skeleton will do."""

import re
from collections import Counter
from typing import Any

from torch import nn

from launcher.models.mixture import mixture_of
from launcher.models.towers import is_inside, towers
from launcher.sizing.flops import ModelFlops

_NO_PRODUCT = re.compile("original_module|lora_embedding|trainable_tokens|token_adapter")
"""PEFT's unused copy of a module, and what it adds to rows of an embedding."""
_ACTIVE_EXPERTS = re.compile(r"experts_per_tok(en)?$|top_?k(_experts)?$|^moe_k$")
_ATTENDS = {"hybrid", "hybrid_sliding", "attention"}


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
        per_pair=6 * _attention_width(config),
        windows=_windows(config),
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
    stated = (n for key, n in vars(config).items() if _ACTIVE_EXPERTS.search(key))
    active = getattr(config, "num_experts_per_tok", None) or next(filter(None, stated), 1)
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


def _windows(config: Any) -> dict[int | None, int]:
    window = getattr(config, "sliding_window", None)
    if not (kinds := getattr(config, "layer_types", None)):
        return {window: getattr(config, "num_hidden_layers", 0)}
    attending = (
        kind
        for kind in kinds
        if kind in _ATTENDS or (kind.endswith("_attention") and kind != "linear_attention")
    )
    return Counter(window if "sliding" in kind else None for kind in attending)
