"""A model that gives one vector for each sequence."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from launcher.artifacts import kinds
from launcher.compat.transformers import attention_implementation
from launcher.config.task import Pooling
from launcher.data.cache import Part
from launcher.distributed.world import World
from launcher.models.attention import PACKED
from launcher.models.packable import start_packing
from launcher.models.packing import Packing
from launcher.models.precision import autocast, rounding
from launcher.models.transfer import on_device
from launcher.tasks import padding
from launcher.tasks.task import Forward


class Pooled(nn.Module):
    def __init__(
        self, model: nn.Module, pooling: Pooling, dtype: torch.dtype, world: World
    ) -> None:
        super().__init__()
        self.model: Any = model
        self.pooling, self.dtype, self.world = pooling, dtype, world
        settings = self.base.config.to_dict()
        self.causal = not kinds.is_encoder(settings)
        self.first_position = kinds.first_position(settings)

    @property
    def base(self) -> Any:
        return self.model.get_base_model()

    @property
    def packs(self) -> bool:
        return attention_implementation(self.base) == PACKED

    def forward(self, parts: Sequence[Part]) -> Tensor:
        parts = parts or [padding.filler(self.base)]
        lengths = on_device([len(part.ids) for part in parts], self.world.device)
        hidden, ends = self._hidden(parts), lengths.cumsum(0)
        if self.pooling == "mean":
            return torch.segment_reduce(hidden.float(), "mean", lengths=lengths, unsafe=True)
        return hidden[ends - 1 if self.pooling == "last" else ends - lengths].float()

    def _hidden(self, parts: Sequence[Part]) -> Tensor:
        """Of all tokens, end to end."""
        base, device = self.base, self.world.device
        inputs = self._packed(parts) if self.packs else padding.padded(parts, base, device)
        options = {"use_cache": False} if self.causal else {}
        with autocast(device, self.dtype):
            hidden: Tensor = base(**inputs, **options)[0]
        return hidden[0] if self.packs else hidden[inputs["attention_mask"].bool()]

    def _packed(self, parts: Sequence[Part]) -> dict[str, Any]:
        lengths = [len(part.ids) for part in parts]
        rows = {
            "input_ids": np.concatenate([part.ids for part in parts]),
            "position_ids": np.concatenate([np.arange(n) for n in lengths]) + self.first_position,
        }
        if padding.has_segments(self.base):  # The model's own zeros end at its last position.
            rows["token_type_ids"] = np.zeros(sum(lengths))
        inputs: dict[str, Any] = {
            name: on_device(row, self.world.device)[None] for name, row in rows.items()
        }
        self.packing = Packing(lengths, causal=self.causal)
        return inputs | {"packing": self.packing}

    @torch.no_grad()
    def try_packing(self, forward: Forward) -> str | None:
        """Pack from now on if the model then gives its own vectors, or else say why not."""
        base = self.base
        if "position_ids" not in inspect.signature(base.forward).parameters:
            return "it takes no positions"
        vocabulary = base.config.get_text_config().vocab_size
        ids = 4 + np.random.RandomState(0).randint(vocabulary // 2, size=24)
        first, second = (Part(part, np.zeros(len(part), np.bool_)) for part in (ids[:7], ids[7:]))
        expected = forward([second])[0]

        def both() -> Packing | None:
            error = (forward([first, second])[1] - expected).norm() / expected.norm()
            alike = (error <= rounding(self.dtype)).int()
            self.world.all_reduce(alike, dist.ReduceOp.MIN)
            return self.packing if alike else None

        return start_packing(base, len(first.ids), both)
