"""New tokens: rows for them in the embedding and the head, and an adapter that trains these."""

from collections.abc import Sequence

import peft
import torch
from torch import nn
from transformers import PreTrainedModel

from launcher.artifacts.settings import token_ids
from launcher.errors import InputError


def add_tokens(
    base: PreTrainedModel,
    adapter: peft.PeftConfig,
    trained: Sequence[int],
    others: Sequence[int],
    extend: bool,
) -> None:
    """Change the base and the adapter's config in place. The `others` need only have a row.

    Without `extend`, tokens that the config lists are taken for all that the user wants.
    """
    stored = getattr(adapter, "trainable_token_indices", None) or []
    known = token_ids(stored)
    require_outputs(base, trained)
    grown = make_room(base, [*trained, *others, *known])
    # Whoever loads the adapter grows the base with other values, so every grown row is saved.
    missing = sorted({*trained, *grown}.difference(known))
    layers, whole = vocabulary_layers(base), tuple(adapter.modules_to_save or ())
    frozen = [name for name in layers if not name.endswith(whole)]
    if not (missing and frozen):
        return
    if known and not extend:
        raise InputError(
            f"model.new_tokens: adapter.trainable_token_indices lack {missing}. Leave that key out."
        )
    embedding = next(iter(layers))
    shared = len({layer.weight for layer in layers.values()}) == 1
    if not hasattr(adapter, "trainable_token_indices") or (shared and len(frozen) < len(layers)):
        if known:
            raise InputError(
                "model.new_tokens: this adapter trains one of two tied layers whole and rows of "
                "the other, so it can take no more tokens. Merge it, and train on the result."
            )
        adapter.modules_to_save = [*whole, *frozen]
    elif shared and isinstance(stored, list):
        adapter.trainable_token_indices = stored + missing
    else:
        # The stored tokens stay first, since their rows are saved in this order.
        indices = stored if isinstance(stored, dict) else {embedding: stored} if stored else {}
        for name in frozen:
            key = next((key for key in indices if name.endswith(key)), name)
            if key in indices or not shared:
                indices[key] = indices.get(key, []) + missing
        adapter.trainable_token_indices = indices


def vocabulary_layers(base: PreTrainedModel) -> dict[str, nn.Module]:
    """The embedding and, if there is one, the head, by their names."""
    names = {module: name for name, module in base.named_modules()}
    layers = (base.get_input_embeddings(), base.get_output_embeddings())
    return {names[layer]: layer for layer in layers if layer is not None}


def require_outputs(base: PreTrainedModel, ids: Sequence[int]) -> None:
    """transformers cannot grow a model that reads more tokens than it writes, nor load it so."""
    rows = [len(layer.get_parameter("weight")) for layer in vocabulary_layers(base).values()]
    if min(rows) < max(rows) and max(ids, default=0) >= min(rows):
        raise InputError(
            f"model.new_tokens: this model reads {rows[0]:,} tokens and writes {rows[-1]:,}, so "
            "its vocabulary cannot grow. Use some of the tokenizer's reserved tokens instead."
        )


def make_room(base: PreTrainedModel, ids: Sequence[int]) -> range:
    """Give these tokens rows, and return the ids of the rows that are new."""
    rows, needed = base.get_input_embeddings().weight.shape[0], max(ids, default=0) + 1
    if needed > rows:
        resize(base, needed)
    return range(rows, needed)


@torch.no_grad()
def resize(base: PreTrainedModel, needed: int) -> None:
    """New rows are the mean of the old, which leaves the other tokens' odds nearly as they were."""
    rows = len(base.get_input_embeddings().weight)
    base.resize_token_embeddings(needed, mean_resizing=False)
    layers = vocabulary_layers(base).values()
    for tensor in {tensor for layer in layers for tensor in layer.parameters()}:
        total = sum(block.sum(0, dtype=torch.float64) for block in tensor[:rows].split(4096))
        tensor[rows:] = total / rows
