"""New tokens: rows for them in the embedding and the head, and an adapter that trains these."""

from collections.abc import Sequence

import peft
import torch
from transformers import PreTrainedModel

from launcher.errors import InputError
from launcher.models.settings import token_ids


def add_tokens(base: PreTrainedModel, adapter: peft.PeftConfig, ids: Sequence[int]) -> None:
    """Change the base and the adapter's config in place."""
    stored = getattr(adapter, "trainable_token_indices", None) or []
    known = set(token_ids(stored))
    grown = make_room(base, [*ids, *known])
    # Whoever loads the adapter grows the base with other values, so every grown row is saved.
    missing = {*ids, *grown} - known
    if not missing:
        return
    names = {module: name for name, module in base.named_modules()}
    embedding, head = base.get_input_embeddings(), base.get_output_embeddings()
    whole = tuple(adapter.modules_to_save or ())
    frozen = [names[one] for one in (embedding, head) if one and not names[one].endswith(whole)]
    tied = head is not None and embedding.weight is head.weight
    if not frozen:
        return
    if known:
        raise InputError(
            f"model.new_tokens: the adapter's trainable_token_indices lack {sorted(missing)}. "
            "Leave that key out or, with init_from, merge the adapter and train on the result."
        )
    if not hasattr(adapter, "trainable_token_indices") or (tied and len(frozen) == 1):
        adapter.modules_to_save = [*whole, *frozen]
    elif tied or head is None:
        adapter.trainable_token_indices = sorted(missing)
    else:
        adapter.trainable_token_indices = dict.fromkeys(frozen, sorted(missing))


def make_room(base: PreTrainedModel, ids: Sequence[int]) -> range:
    """Give these tokens rows, and return the ids of the rows that are new."""
    rows, needed = base.get_input_embeddings().weight.shape[0], max(ids, default=0) + 1
    if needed > rows:
        _grow(base, rows, needed)
    return range(rows, needed)


@torch.no_grad()
def _grow(base: PreTrainedModel, rows: int, needed: int) -> None:
    """New rows are the mean of the old, which leaves the other tokens' odds nearly as they were."""
    base.resize_token_embeddings(needed, mean_resizing=False)
    layers = (base.get_input_embeddings(), base.get_output_embeddings())
    for tensor in {tensor for layer in layers if layer for tensor in layer.parameters()}:
        total = sum(block.sum(0, dtype=torch.float64) for block in tensor[:rows].split(4096))
        tensor[rows:] = total / rows
