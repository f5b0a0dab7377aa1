"""Whether the model can learn to end its turn.

A base that was pretrained on plain text never saw its template's end-of-turn token. That token's
row in the head is then all but equal to the rows of other unseen tokens, and no adapter below a
frozen head can tell them apart: the tuned model answers well, and never stops.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import AutoTokenizer

from launcher.config.schema import Config
from launcher.models.settings import token_ids
from launcher.runs.plan import PinnedModel

_ALIKE = 0.05
"""A distance between rows, relative to their length. SmolLM2-135M's `<|im_end|>` is 0.014 from its
nearest row, 0.14 after instruction tuning, and ordinary tokens are 0.7 or more from theirs."""
_WINDOW = 1024


def untrained(config: Config, model: PinnedModel, adapted: Any, ids: Sequence[int]) -> list[str]:
    """A warning, if the base never trained one of these tokens and the adapter will not."""
    if not ids or config.full:
        return []
    head = adapted.get_output_embeddings()
    if any(weight.requires_grad for weight in head.parameters()):
        indices = getattr(adapted.active_peft_config, "trainable_token_indices", None) or ids
        ids = [token_id for token_id in ids if token_id not in token_ids(indices)]
    unseen = [token_id for token_id in ids if _has_twin(model.path, token_id)]
    if not unseen:
        return []
    trusted = config.model.trust_remote_code
    tokenizer = AutoTokenizer.from_pretrained(model.path, trust_remote_code=trusted)
    tokens: list[str] = tokenizer.convert_ids_to_tokens(unseen)
    setting = json.dumps([*config.model.new_tokens, *tokens], ensure_ascii=False)
    return [
        f"model.name: {model.name} never learnt the end-of-turn token {', '.join(tokens)}, "
        "and the adapter leaves the head frozen, so the tuned model may never stop. "
        f"Set model.new_tokens: {setting} to train its rows."
    ]


def _has_twin(folder: Path, token_id: int) -> bool:
    # A tied checkpoint holds only the embedding.
    for ending in ("lm_head.weight", "embed_out.weight", "embed_tokens.weight", "wte.weight"):
        for path in sorted(folder.glob("model*.safetensors")):
            with safe_open(path, "pt") as file:
                if key := next((key for key in file.keys() if key.endswith(ending)), None):  # noqa: SIM118
                    return _twin_in(file.get_slice(key), token_id)
    return False


def _twin_in(head: Any, token_id: int) -> bool:
    """Unseen tokens lie at either end of the vocabulary, or beside the other special ones."""
    rows = head.get_shape()[0]
    if token_id >= rows:
        return False
    own = head[token_id : token_id + 1].float()
    for start in {max(0, first) for first in (0, token_id - _WINDOW // 2, rows - _WINDOW)}:
        distances = (head[start : min(start + _WINDOW, rows)].float() - own).norm(dim=1)
        others = torch.arange(start, start + len(distances)) != token_id
        if (distances[others] <= _ALIKE * own.norm()).any():
            return True
    return False
