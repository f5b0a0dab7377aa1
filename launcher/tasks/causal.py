"""A causal language model that gives the summed loss of each example in a micro-batch."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import pairwise, starmap
from typing import Any

import numpy as np
import peft
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from launcher.models import dropout
from launcher.models.batcher import Batcher, JoinedSequences, holders
from launcher.models.full import Full
from launcher.models.head import Head
from launcher.models.precision import autocast
from launcher.models.transfer import on_device
from launcher.sizing.chunks import rows_in_a_chunk
from launcher.tasks.token_loss import TokenLoss, token_facts

Row = tuple[np.ndarray, np.ndarray]
"""Token ids, and for each whether it is a label."""


@dataclass
class MicroBatch:
    sequences: JoinedSequences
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
        sharing: Callable[[int], Hashable] | None = None,
    ) -> "MicroBatch":
        """With `sharing`, no token after the last label is computed, and a prefix only once for
        the examples for whose lengths it is equal."""
        inputs = [np.asarray(ids, np.int64) for ids, _ in rows]
        wanted = [np.flatnonzero(trained) for _, trained in rows]
        labels = np.concatenate([ids[where] for ids, where in zip(inputs, wanted, strict=True)])
        lengths, kinds = [len(ids) for ids in inputs], None
        if sharing:
            inputs = [ids[: at.max(initial=1)] for ids, at in zip(inputs, wanted, strict=True)]
            kinds = [sharing(length) for length in lengths]
        sequences, places = JoinedSequences.of(inputs, device, lengths, kinds)
        keys = np.empty(len(sequences.ids), np.int32)
        keys[places] = dropout.token_keys(inputs, causal=True)
        sequences.keys = on_device(torch.from_numpy(keys), device)
        starts = np.cumsum([0, *map(len, inputs[:-1])])
        before = [start + where - 1 for start, where in zip(starts, wanted, strict=True)]
        return cls(
            sequences=sequences,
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
        base = model.get_base_model()
        self.head: Head | None = Head.of(base)
        self.batcher = Batcher(base)
        head = base.get_output_embeddings()
        self.bodies = [one for one in holders(base) if head not in set(one.modules())]
        """The parts that give hidden states, outermost first. A list gives them no new name."""

    def forward(
        self,
        batch: MicroBatch,
        logits: bool = False,
        summed: bool = True,
        token_loss: TokenLoss | None = None,
        temperature: float = 1,
    ) -> Tensor:
        """Each example's summed loss; or else each label's `logits`, or its loss not `summed`."""
        with autocast(batch.labels.device, self.dtype):
            outputs = self.batcher.run(self._outputs, batch.sequences, batch.predictors)
            if self.head is None:
                own = outputs.float() if temperature == 1 else outputs.float() / temperature
                if logits:
                    return own
                losses = functional.cross_entropy(own, batch.labels, reduction="none")
                if token_loss:
                    losses = token_loss(-losses, token_facts(batch.labels, batch.label_counts), own)
            else:
                keys, head = batch.sequences.keys, self.head.at(temperature)
                with dropout.of_tokens(None if keys is None else keys[batch.predictors]):
                    if logits:
                        return head.logits(outputs)
                    if token_loss:
                        losses = _custom_losses(head, outputs, batch, token_loss)
                    else:
                        losses = head.losses(outputs, batch.labels, batch.most_labels)
        if not summed:
            return losses
        return torch.stack([part.sum() for part in losses.split(batch.label_counts)])

    def _outputs(self, **inputs: Any) -> Tensor:
        """Hidden states for the head, or without one the model's own logits."""
        if self.head is None:
            logits: Tensor = self.model.get_base_model()(**inputs, use_cache=False).logits
            return logits
        hidden: Tensor = self.bodies[0](**inputs, use_cache=False)[0]
        return hidden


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
    edges = [len(hidden) * number // chunks for number in range(chunks + 1)]
    losses = []
    with set_checkpoint_early_stop(False):
        for part in starmap(slice, pairwise(edges)):
            own = dropout.for_rows(of_chunk, part)
            losses.append(checkpoint(own, hidden[part], facts[part], use_reentrant=False))
    return torch.cat(losses)
