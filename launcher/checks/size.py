"""What the memory plan needs to know of a model, taken from its skeleton."""

import re
from collections import Counter
from typing import Any

from torch import nn

from launcher.models.fused import is_fused_mlp
from launcher.runs.size import ModelSize


def model_size(base: Any, adapted: nn.Module) -> ModelSize:
    by_layer: Counter[str] = Counter()
    for name, weight in base.named_parameters():
        layer = re.match(r".*?\.\d+\.", name)
        by_layer[layer[0] if layer else ""] += weight.numel()
    outside = by_layer.pop("", 0)
    text = base.config.get_text_config()
    vocabulary, hidden = base.get_input_embeddings().weight.shape
    intermediate = getattr(text, "moe_intermediate_size", None) or getattr(
        text, "intermediate_size", None
    )
    if isinstance(intermediate, list):
        intermediate = max(intermediate)
    experts = getattr(text, "num_experts_per_tok", None)
    return ModelSize(
        parameters=outside + by_layer.total(),
        trainable=sum(weight.numel() for weight in adapted.parameters() if weight.requires_grad),
        largest_layer=max(by_layer.values(), default=0),
        layers=getattr(text, "num_hidden_layers", len(by_layer)),
        hidden=hidden,
        vocabulary=vocabulary,
        intermediate=(intermediate or 4 * hidden) * (experts or 1),
        embedding=outside,
        # A shared expert may be fused, but the routed ones are not.
        fused_mlps=not experts and sum(map(is_fused_mlp, adapted.modules())) >= len(by_layer) > 0,
    )
