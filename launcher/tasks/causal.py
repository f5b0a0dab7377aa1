"""A causal language model that gives the summed loss of each example in a micro-batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import peft
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from launcher.compat.transformers import attention_implementation
from launcher.models.attention import PACKED
from launcher.models.full import Full
from launcher.models.head import Head
from launcher.models.packing import Packing
from launcher.models.precision import autocast
from launcher.models.transfer import on_device
from launcher.sizing.chunks import rows_in_a_chunk
from launcher.tasks.token_loss import TokenLoss, token_facts

Row = tuple[np.ndarray, np.ndarray]
"""Token ids, and for each whether it is a label."""


@dataclass
class MicroBatch:
    """Examples end to end, without padding."""

    ids: Tensor
    positions: Tensor
    packing: Packing
    predictors: Tensor
    """Where the token before each label is."""
    labels: Tensor
    label_counts: list[int]
    most_labels: int

    @classmethod
    def of(
        cls,
        rows: Sequence[Row],
        most_labels: int,
        device: torch.device,
        share_prefixes: bool = False,
    ) -> "MicroBatch":
        """`share_prefixes` computes a shared prefix once, and no token after the last label."""
        inputs = [np.asarray(ids, np.int64) for ids, _ in rows]
        wanted = [np.flatnonzero(trained) for _, trained in rows]
        labels = np.concatenate([ids[where] for ids, where in zip(inputs, wanted, strict=True)])
        if share_prefixes:
            inputs = [ids[: at.max(initial=1)] for ids, at in zip(inputs, wanted, strict=True)]
            packing, kept, places = Packing.sharing(inputs, device)
        else:
            packing = Packing([len(ids) for ids in inputs])
            kept = places = np.arange(sum(packing.lengths))
        starts = np.cumsum([0, *map(len, inputs[:-1])])
        before = [start + where - 1 for start, where in zip(starts, wanted, strict=True)]
        positions = np.concatenate([np.arange(len(ids)) for ids in inputs])
        return cls(
            ids=on_device(np.concatenate(inputs)[kept], device)[None],
            positions=on_device(positions[kept], device)[None],
            packing=packing,
            predictors=on_device(places[np.concatenate(before)], device),
            labels=on_device(labels, device),
            label_counts=[len(where) for where in wanted],
            most_labels=max(most_labels, len(labels)),
        )


def all_labelled(ids: Sequence[int] | np.ndarray) -> Row:
    return np.asarray(ids), np.arange(len(ids)) > 0


class CausalLoss(nn.Module):
    """Computes the loss inside `forward`, where sharded weights can be reached."""

    def __init__(self, model: peft.PeftModel | Full, dtype: torch.dtype) -> None:
        super().__init__()
        self.model = model
        self.dtype = dtype
        self.head: Head | None = Head.of(model.get_base_model())

    def forward(
        self,
        batch: MicroBatch,
        logits: bool = False,
        summed: bool = True,
        token_loss: TokenLoss | None = None,
    ) -> Tensor:
        """Each example's summed loss; or else each label's `logits`, or its loss not `summed`."""
        base = self.model.get_base_model()
        inputs = {"input_ids": batch.ids, "use_cache": False}
        where: tuple[int | Tensor, Tensor] = 0, batch.predictors
        if attention_implementation(base) == PACKED:
            inputs |= {"position_ids": batch.positions, "packing": batch.packing}
        elif len(batch.packing.lengths) > 1:  # No token looks ahead, so the padding needs no mask.
            rows = batch.ids[0].split(batch.packing.lengths)
            inputs["input_ids"] = pad_sequence(list(rows), batch_first=True)
            row = (batch.positions[0] == 0).cumsum(0) - 1
            where = row[batch.predictors], batch.positions[0, batch.predictors]
        with autocast(batch.ids.device, self.dtype):
            if self.head is None:
                own: Tensor = base(**inputs).logits[where].float()
                if logits:
                    return own
                losses = functional.cross_entropy(own, batch.labels, reduction="none")
                if token_loss:
                    losses = token_loss(-losses, token_facts(batch.labels, batch.label_counts), own)
            else:
                hidden = base.base_model(**inputs)[0][where]
                if logits:
                    return self.head.logits(hidden)
                if token_loss:
                    losses = _custom_losses(self.head, hidden, batch, token_loss)
                else:
                    losses = self.head.losses(hidden, batch.labels, batch.most_labels)
        if not summed:
            return losses
        return torch.stack([part.sum() for part in losses.split(batch.label_counts)])


def _custom_losses(head: Head, hidden: Tensor, batch: MicroBatch, token_loss: TokenLoss) -> Tensor:
    facts = token_facts(batch.labels, batch.label_counts)
    if not token_loss.reads_logits:
        return token_loss(-head.losses(hidden, batch.labels, batch.most_labels), facts)

    def of_chunk(hidden: Tensor, facts: Tensor) -> Tensor:
        logits = head.logits(hidden)
        losses = functional.cross_entropy(logits, facts[:, 0], reduction="none")
        return token_loss(-losses, facts, logits)

    # Sharded ranks must call the head equally often. Each chunk's logits are recomputed in the
    # backward pass, which torch would end early by an exception through the user's function.
    chunks = math.ceil(batch.most_labels / rows_in_a_chunk(head.vocabulary))
    if chunks == 1:
        return of_chunk(hidden, facts)
    pairs = zip(hidden.tensor_split(chunks), facts.tensor_split(chunks), strict=True)
    with set_checkpoint_early_stop(False):
        return torch.cat([checkpoint(of_chunk, *pair, use_reentrant=False) for pair in pairs])
