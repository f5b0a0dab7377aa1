"""Whether a model can take several examples in one row. The model itself is tested."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedModel

from launcher.compat.transformers import attention_implementation
from launcher.models.attention import PACKED
from launcher.models.packing import Packing


def start_packing(
    model: PreTrainedModel, first_length: int, trial: Callable[[], Packing | None]
) -> str | None:
    """Switch to packed attention, or say why not.

    `trial` packs two examples, and gives their packing if the second comes out as it does alone.
    """
    if reason := _obstacle(model):
        return reason
    own_attention, window = attention_implementation(model), _declared_window(model)
    model.set_attn_implementation(PACKED)
    with _poisoned(model, first_length):
        packing = trial()
    if packing is None:
        reason = "packed examples would influence each other"
    elif window and not (packing.causal and window in packing.windows):
        reason = "its sliding window exists only as a mask"
    else:
        return None
    model.set_attn_implementation(own_attention)
    return reason


def _obstacle(model: PreTrainedModel) -> str | None:
    """What the architecture itself says against packing."""
    config = model.config.get_text_config()
    layer_types = set(getattr(config, "layer_types", None) or ())
    if others := layer_types - {"full_attention", "sliding_attention"}:
        return f"it has layers of type {min(others)}"
    if not model.is_backend_compatible():
        return "its attention cannot be replaced"
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = {part.get("rope_type") for part in (rope, *rope.values()) if isinstance(part, dict)}
    if kinds & {"dynamic", "longrope"}:
        return "its position encoding depends on the longest example"
    return None


def _poisoned(model: PreTrainedModel, tokens: int) -> RemovableHandle:
    """Make the row's first tokens NaN. Any leak, however weak and in whatever dtype, carries it."""

    def poison(module: nn.Module, inputs: object, embedded: Tensor) -> Tensor:
        embedded = embedded.clone()
        embedded[:, :tokens] = torch.nan
        return embedded

    handle: RemovableHandle = model.get_input_embeddings().register_forward_hook(poison)
    return handle


def _declared_window(model: PreTrainedModel) -> int | None:
    config = model.config.get_text_config()
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"]
    return getattr(config, "sliding_window", None) if "sliding_attention" in layer_types else None
