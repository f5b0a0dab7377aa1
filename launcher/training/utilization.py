"""Model FLOPs utilization (MFU): the FLOPs that a step needed, as a share of its GPUs' peak."""

import math
from typing import Any

import torch
from torch import nn

from launcher.cluster.peaks import peak_flops
from launcher.models.batcher import JoinedSequences
from launcher.models.flops import model_flops
from launcher.sizing.flops import ModelFlops

_TERA = 1e12


class FlopMeter:
    """Counts on the host, from what each micro-batch really holds: a shared prefix counts once."""

    def __init__(self, flops: ModelFlops, peak: float | None, module: nn.Module) -> None:
        self._flops, self._peak, self._done = flops, peak, 0.0
        module.register_forward_pre_hook(self._count)

    @classmethod
    def of(
        cls, model: Any, module: nn.Module, dtype: torch.dtype, device: torch.device
    ) -> "FlopMeter | None":
        """`module` is the task's. No engine may have sharded the model's weights yet."""
        if device.type != "cuda":
            return None
        peak = peak_flops(torch.cuda.get_device_name(device), dtype != torch.float32)
        return cls(model_flops(model), peak, module)

    def take(self) -> list[float]:
        """This rank's teraFLOPs since the last call, and its peak, for a sum over the ranks."""
        done, self._done = self._done, 0.0
        return [done / _TERA, self._peak / _TERA if self._peak else math.nan]

    def _count(self, module: nn.Module, arguments: tuple[Any, ...]) -> None:
        if not (module.training and torch.is_grad_enabled()):
            return
        batch = arguments[0]
        sequences = getattr(batch, "sequences", batch)
        if isinstance(sequences, JoinedSequences):
            sizes = list(zip(sequences.packing.lengths, sequences.packing.contexts, strict=True))
        else:  # A cross-encoder's pairs.
            sizes = [(len(part.ids), len(part.ids)) for part in batch]
        self._done += self._flops.of(sizes, sum(getattr(batch, "label_counts", ())))
