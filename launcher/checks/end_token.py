"""Whether the model can learn to end its turn.

A base that was pretrained on plain text never saw its template's end-of-turn token. That token's
row in the head is then all but equal to the rows of other unseen tokens, and no adapter below a
frozen head can tell them apart: the tuned model answers well, and never stops.
"""

from collections.abc import Sequence
from typing import Any

import torch

from launcher.artifacts.pinned import PinnedModel
from launcher.artifacts.settings import token_ids
from launcher.config.schema import Config
from launcher.models import stored

_ALIKE = 0.05
"""A distance between rows, relative to their length. SmolLM2-135M's `<|im_end|>` is 0.014 from its
nearest row, 0.14 after instruction tuning, and ordinary tokens are 0.7 or more from theirs."""
_WINDOW = 1024


def unlearnt(config: Config, model: PinnedModel, adapted: Any, ids: Sequence[int]) -> list[int]:
    """Those of these tokens that the base never trained, and that the adapter would not."""
    if not ids or config.full:
        return []
    head = adapted.get_output_embeddings()
    if any(weight.requires_grad for weight in head.parameters()):
        indices = getattr(adapted.active_peft_config, "trainable_token_indices", None) or ids
        ids = [token_id for token_id in ids if token_id not in token_ids(indices)]
    tensors = list(stored.tensors(model.path)) if ids else []
    # A tied checkpoint holds only the embedding.
    for ending in ("lm_head.weight", "embed_out.weight", "embed_tokens.weight", "wte.weight"):
        if found := [(shape, weight) for key, shape, weight in tensors if key.endswith(ending)]:
            # A part that speaks or draws has a smaller vocabulary of its own, under a like name.
            shape, weight = max(found, key=lambda one: tuple(one[0]))
            return [token_id for token_id in ids if _has_twin(weight, shape[0], token_id)]
    return []


def _has_twin(head: Any, rows: int, token_id: int) -> bool:
    """Unseen tokens lie at either end of the vocabulary, or beside the other special ones."""
    if token_id >= rows:
        return False
    own = head[token_id : token_id + 1].float()
    for start in {max(0, first) for first in (0, token_id - _WINDOW // 2, rows - _WINDOW)}:
        distances = (head[start : min(start + _WINDOW, rows)].float() - own).norm(dim=1)
        others = torch.arange(start, start + len(distances)) != token_id
        if (distances[others] <= _ALIKE * own.norm()).any():
            return True
    return False
