"""A model that gives one vector for each sequence."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from launcher.artifacts import kinds
from launcher.config.task import Pooling
from launcher.data.cache import Part
from launcher.models import dropout
from launcher.models.batchable import Probe
from launcher.models.batcher import Batcher, JoinedSequences
from launcher.models.packing import Packing
from launcher.models.precision import autocast
from launcher.models.transfer import on_device
from launcher.runs.batching import Batching
from launcher.tasks import padding
from launcher.tasks.task import Forward


class Pooled(nn.Module):
    def __init__(
        self, model: nn.Module, pooling: Pooling, dtype: torch.dtype, device: torch.device
    ) -> None:
        super().__init__()
        self.model: Any = model
        self.pooling, self.dtype, self.device = pooling, dtype, device
        settings = self.base.config.to_dict()
        causal = not kinds.is_encoder(settings)
        self.batcher = Batcher(self.base, causal, kinds.first_position(settings))

    @property
    def base(self) -> Any:
        return self.model.get_base_model()

    def batch(self, parts: Sequence[Part]) -> JoinedSequences:
        inputs = [part.ids for part in parts or [padding.filler(self.base)]]
        batch, _ = JoinedSequences.of(inputs, self.device)
        keys = dropout.token_keys(inputs, causal=False)
        batch.keys = on_device(torch.from_numpy(keys), self.device)
        return batch

    def forward(self, batch: JoinedSequences, pool: bool = True) -> Tensor:
        with autocast(self.device, self.dtype):
            hidden = self.batcher.run(self._hidden, batch)
        if not pool:
            return hidden.float()
        lengths = on_device(batch.lengths, self.device)
        ends = lengths.cumsum(0)
        if self.pooling == "mean":
            return torch.segment_reduce(hidden.float(), "mean", lengths=lengths, unsafe=True)
        return hidden[ends - 1 if self.pooling == "last" else ends - lengths].float()

    def _hidden(self, **inputs: Any) -> Tensor:
        if padding.has_segments(self.base):  # The model's own zeros end at its last position.
            inputs["token_type_ids"] = torch.zeros_like(inputs["input_ids"])
        if self.batcher.causal:
            inputs["use_cache"] = False
        hidden: Tensor = self.base(**inputs)[0]
        return hidden

    @torch.no_grad()
    def choose_batching(self, forward: Forward) -> Batching:
        def outputs(inputs: Sequence[np.ndarray]) -> tuple[Sequence[Tensor], Packing]:
            batch, _ = JoinedSequences.of(inputs, self.device)
            return forward(batch, pool=False).split(batch.lengths), batch.packing

        return Probe(self.batcher, outputs, self.dtype).choose()
