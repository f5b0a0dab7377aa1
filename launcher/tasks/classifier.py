"""A model with a classification head, which gives each sequence a row of logits."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from launcher.data.cache import Part
from launcher.models import dropout
from launcher.models.batcher import row_numbers
from launcher.models.lengths import OwnLengths
from launcher.models.precision import autocast
from launcher.runs.batching import Batching
from launcher.tasks import padding
from launcher.tasks.task import Forward, MicroStep, Samples


class Classifier(nn.Module):
    batching = Batching(mode="padded", reason="a classifier gives one result for each row")

    def __init__(self, model: Any, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        self.model: Any = model
        self.dtype, self.device = dtype, device
        self.own_lengths = OwnLengths(model.get_base_model())

    def forward(self, parts: Sequence[Part]) -> Tensor:
        """A head with one output gives one number for each sequence."""
        base = self.model.get_base_model()
        parts = parts or [padding.filler(base)]
        inputs, lengths = padding.padded(parts, base, self.device), [len(one.ids) for one in parts]
        rows = row_numbers(inputs["input_ids"])
        with (
            autocast(self.device, self.dtype),
            self.own_lengths.of(lengths, rows),
            dropout.of_tokens(padding.padded_keys(parts, self.device)),
        ):
            logits: Tensor = base(**inputs).logits
        return logits.squeeze(1).float()

    def samples_of(self, samples: Sequence[Sequence[Part]]) -> Samples:
        def run(forward: Forward, micro_step: MicroStep, rank: int) -> Tensor:
            return forward([part for number in micro_step[rank] for part in samples[number]])

        return Samples([[len(part.ids) for part in sample] for sample in samples], run, "padded")
