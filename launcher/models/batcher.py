"""Takes several sequences through a model: packed into one row, padded, or one by one."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from launcher.compat.transformers import attention_implementation
from launcher.models import dropout
from launcher.models.attention import PACKED
from launcher.models.attention.choice import Choice
from launcher.models.lengths import OwnLengths
from launcher.models.packing import Packing
from launcher.models.transfer import on_device
from launcher.runs.batching import Mode

_RECURRENT = {"linear_attention", "conv", "hybrid", "hybrid_sliding"}
_DELTA_RULE_CHUNK = 64


@dataclass
class JoinedSequences:
    """End to end, without padding. The tensors have one value for each token."""

    ids: Tensor
    positions: Tensor
    owners: Tensor
    """The number of each token's sequence."""
    packing: Packing
    lengths: Sequence[int]
    """Of the whole examples, even where only a part of one is computed."""
    most: int = 0
    """The most sequences that any rank has at this moment."""
    keys: Tensor | None = None
    """What each token's dropout masks follow from."""

    @classmethod
    def of(
        cls,
        inputs: Sequence[np.ndarray],
        device: torch.device,
        lengths: Sequence[int] = (),
        sharing: Sequence[Hashable] | None = None,
    ) -> tuple["JoinedSequences", np.ndarray]:
        """Also gives each token's place. Inputs with equal `sharing` share their prefixes."""
        sizes = [len(ids) for ids in inputs]
        if sharing is None:
            packing, kept = Packing(sizes), np.arange(sum(sizes))
            places = kept
        else:
            packing, kept, places = Packing.sharing(inputs, device, sharing)
        positions = np.concatenate([np.arange(size) for size in sizes])
        columns = np.concatenate(inputs), positions, np.repeat(np.arange(len(sizes)), sizes)
        ids, at, owners = on_device(np.stack(columns)[:, kept], device)
        return cls(ids, at, owners, packing, lengths or sizes), places


class Batcher:
    """It goes one by one until it is told what else is right for the model."""

    def __init__(
        self, model: PreTrainedModel, causal: bool = True, first_position: int = 0
    ) -> None:
        self.model, self.causal, self.first_position = model, causal, first_position
        self.language = holders(model)[-1]
        self.layer_types = set(getattr(self.language.config, "layer_types", None) or ())
        self.recurrent = self.layer_types & _RECURRENT
        self.own_lengths = OwnLengths(model)
        self.chunk = max(map(_scan_chunk, self.language.modules())) if self.recurrent else 1
        """The recurrent layers pad each row to a multiple of this, which takes memory."""
        self.attention = attention_of(model)
        self.mode: Mode = "single"
        self.masked = False
        self._own_attention = attention_implementation(self.language)

    def use(self, mode: Mode, masked: bool = False) -> None:
        """Where no token looks ahead, padding need not be `masked`, and attention is faster."""
        self.mode, self.masked = mode, masked or not self.causal
        wanted = PACKED if mode == "packed" else self._own_attention
        if attention_implementation(self.language) != wanted:
            self.language.set_attn_implementation(wanted)

    def run(
        self,
        call: Callable[..., Tensor],
        batch: JoinedSequences,
        wanted: Tensor | slice = slice(None),
    ) -> Tensor:
        """What `call` gives for the `wanted` tokens. It takes the keywords of a model."""
        if self.mode == "packed":
            with (
                self.own_lengths.of(batch.lengths, batch.owners[None]),
                dropout.of_tokens(batch.keys),
            ):
                return call(**self._packed(batch))[0, wanted]
        if self.mode == "single":
            return self._one_by_one(call, batch)[wanted]
        shape, where = (len(batch.lengths), max(batch.lengths)), (batch.owners, batch.positions)
        ids = batch.ids.new_full(shape, pad_token(self.model)).index_put_(where, batch.ids)
        inputs = {"input_ids": ids}
        if self.masked:
            mask = torch.zeros_like(ids).index_put_(where, torch.ones_like(batch.ids))
            inputs["attention_mask"] = mask
        keys = batch.keys
        keys = None if keys is None else keys.new_ones(shape).index_put_(where, keys)
        with self.own_lengths.of(batch.lengths, row_numbers(ids)), dropout.of_tokens(keys):
            return call(**inputs)[batch.owners[wanted], batch.positions[wanted]]

    def _packed(self, batch: JoinedSequences) -> dict[str, Any]:
        packing = batch.packing
        packing.causal, packing.choice = self.causal, self.attention
        inputs = {
            "input_ids": batch.ids[None],
            "position_ids": batch.positions[None] + self.first_position,
            "packing": packing,
        }
        return inputs | (boundaries(batch) if self.recurrent else {})

    def _one_by_one(self, call: Callable[..., Tensor], batch: JoinedSequences) -> Tensor:
        def alone(start: int, end: int) -> Tensor:
            ids, keys = batch.ids[start:end], None if batch.keys is None else batch.keys[start:end]
            with self.own_lengths.of([len(ids)], row_numbers(ids[None])), dropout.of_tokens(keys):
                return call(input_ids=ids[None])[0]

        edges = accumulate(batch.packing.lengths, initial=0)
        outputs = torch.cat([alone(*span) for span in pairwise(edges)])
        # Sharded ranks must take equally many passes, forward and backward.
        for _ in range(batch.most - len(batch.lengths)):
            outputs = outputs + 0 * alone(0, 2)[0]
        return outputs


def boundaries(batch: JoinedSequences) -> dict[str, Any]:
    """What transformers hands to the kernels of convolutions, Mamba and the delta rule."""
    edges, _ = batch.packing.edges(batch.ids.device)
    longest = max(batch.packing.lengths)
    return {
        "seq_idx": batch.owners[None].int(),
        "cu_seq_lens_q": edges,
        "cu_seq_lens_k": edges,
        "max_length_q": longest,
        "max_length_k": longest,
    }


def holders(model: PreTrainedModel) -> list[PreTrainedModel]:
    """From the model itself down to its bare language model, through any multimodal wrapper."""
    table = model.get_input_embeddings()
    parts = [part for part in model.modules() if isinstance(part, PreTrainedModel)]
    return [part for part in parts if any(module is table for module in part.modules())] or [model]


def attention_of(model: PreTrainedModel) -> Choice:
    """How the model attends in packed rows. All its batchers share this."""
    choice: Choice = vars(holders(model)[-1]).setdefault("launcher_attention", Choice())
    return choice


def pad_token(model: nn.Module) -> int:
    config = model.config.get_text_config()  # type: ignore[union-attr,operator]
    token = getattr(config, "pad_token_id", None) or 0
    return token if 0 <= token < getattr(config, "vocab_size", token + 1) else 0


def row_numbers(ids: Tensor) -> Tensor:
    return torch.arange(len(ids), device=ids.device)[:, None].expand_as(ids)


def _scan_chunk(module: nn.Module) -> int:
    default = _DELTA_RULE_CHUNK if "Delta" in type(module).__name__ else 1
    chunk: int = getattr(module, "chunk_size", None) or default
    return chunk
