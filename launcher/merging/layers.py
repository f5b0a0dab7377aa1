"""Merges one of PEFT's layers, mostly by PEFT's own arithmetic, and probes the result.

The probe gives random inputs to the layer with its adapter unmerged, and then to the merged
weights. It runs in float32, since rounding would hide an error as large as a small update.
"""

import copy
import math
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners import lora
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from transformers.pytorch_utils import Conv1D

from launcher.errors import InputError, RunError
from launcher.merging.inputs import DIVERGED
from launcher.merging.tensors import Buffers, Stored, blocks

PROBES = 2
TOLERANCE = 2e-5
"""Relative to the size of the layer's answers. Float32's own error is some 50 times smaller."""
_NAME = "default"


def can_probe(layer: BaseTunerLayer) -> bool:
    base = layer.get_base_layer()
    if isinstance(base, nn.Embedding):
        # Those for positions take other inputs than row numbers.
        return type(base).forward is nn.Embedding.forward or hasattr(base, "embed_scale")
    return isinstance(layer, lora.ParamWrapper) or isinstance(
        base, nn.Linear | Conv1D | nn.Conv1d | nn.Conv2d | nn.Conv3d
    )


def works_by_rows(layer: BaseTunerLayer) -> bool:
    """Whether it changes the weight alone, and each row without regard to the others."""
    if type(layer) is TrainableTokensLayer:
        return True
    if type(layer) not in (lora.Linear, lora.Embedding):
        return False
    return not (
        layer.lora_variant or layer.lora_bias[_NAME] or isinstance(layer.base_layer, Conv1D)
    )


class Layer:
    """A private copy of a weightless layer, with the adapter's values in it."""

    def __init__(
        self,
        name: str,
        layer: BaseTunerLayer,
        values: dict[int, Stored],
        device: str,
        probe_seconds: list[float],
    ) -> None:
        self.name, self.device, self.probe_seconds = name, device, probe_seconds
        real: dict[int, Any] = {id(b): b.to(device) for b in layer.buffers() if not b.is_meta}
        for parameter in layer.parameters():
            stored = values.get(id(parameter))
            value = (
                stored.read().to(device, torch.float32) if stored else torch.empty(0, device=device)
            )
            real[id(parameter)] = nn.Parameter(value, requires_grad=False)
        self.layer = copy.deepcopy(layer, real)
        self.base = self.layer.get_base_layer()
        self.inputs: torch.Tensor | None = None
        if isinstance(self.base, nn.Embedding):
            self.base.padding_idx = None

    def merge(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """All of the base layer's tensors at once."""
        for name, parameter in self.base.named_parameters():
            parameter.data = tensors[name].to(self.device, copy=True)
        self._probed(self._merge_nested)
        merged = {name: parameter.data.cpu() for name, parameter in self.base.named_parameters()}
        # An untrained DoRA or rotation is the identity only to within float32's error.
        return {
            name: tensors[name] if torch.dist(t, tensors[name]) <= 1e-6 * t.norm() else t
            for name, t in merged.items()
        }

    def _merge_nested(self) -> None:
        layer = self.layer
        while isinstance(layer, BaseTunerLayer):
            layer.merge()
            layer = layer.base_layer

    def by_rows(self, buffers: Buffers) -> Callable[[slice, torch.Tensor], torch.Tensor]:
        """For a layer that `works_by_rows`: from some rows of the weight to the merged ones."""
        layer, weight = self.layer, self.base.weight
        self.base.bias = None
        plain = type(self.base).forward is nn.Linear.forward
        if type(layer) is lora.Linear and plain and self.device == "cpu":
            return self._linear_by_rows(buffers)
        if isinstance(layer, TrainableTokensLayer):
            tokens, part = layer.token_indices[_NAME], layer.trainable_tokens_delta[_NAME]
        elif isinstance(layer, lora.Embedding):
            part = layer.lora_embedding_A[_NAME]
        else:
            part = layer.lora_B[_NAME].weight
        whole = part.data

        def merge() -> None:
            if isinstance(layer, TrainableTokensLayer):
                weight.data = layer.get_merged_weights([_NAME])
            else:
                weight.data = layer.get_delta_weight(_NAME).add_(weight)

        def merge_rows(rows: slice, values: torch.Tensor) -> torch.Tensor:
            if isinstance(layer, TrainableTokensLayer):
                here = [i for i, token in enumerate(tokens) if rows.start <= token < rows.stop]
                if not here:
                    return values
                layer.token_indices[_NAME] = [tokens[i] - rows.start for i in here]
                part.data = whole[here]
            else:
                part.data = whole[:, rows] if isinstance(layer, lora.Embedding) else whole[rows]
            weight.data = values.to(self.device)
            self._probed(merge)
            return weight.data.cpu()

        return merge_rows

    def _linear_by_rows(self, buffers: Buffers) -> Callable[[slice, torch.Tensor], torch.Tensor]:
        """Most of a merge. PEFT's layer is asked once for what it adds to the base's answer."""
        layer, base = self.layer, self.base
        down, up = layer.lora_A[_NAME].weight, layer.lora_B[_NAME].weight
        first_block = blocks((len(up), base.in_features))[0].stop
        inputs = self._random(self._probe_count(first_block, base.in_features), base.in_features)
        base.forward = lambda x: x.new_zeros(len(x), len(up))
        added = layer(inputs)

        def merge_rows(rows: slice, values: torch.Tensor) -> torch.Tensor:
            merged = buffers.get("merged", values.shape)
            torch.addmm(values, up[rows], down, alpha=layer.scaling[_NAME], out=merged)
            started = time.perf_counter()
            self._compare(F.linear(inputs, merged), F.linear(inputs, values).add_(added[:, rows]))
            self.probe_seconds.append(time.perf_counter() - started)
            return merged

        return merge_rows

    def _probed(self, merge: Callable[[], None]) -> None:
        started = time.perf_counter()
        if self.inputs is None or isinstance(self.base, nn.Embedding):
            self.inputs = self._inputs()
        inputs = self.inputs
        expected = self._answer(self.layer, inputs)
        paused = time.perf_counter()
        merge()
        started += time.perf_counter() - paused
        self._compare(self._answer(self.base, inputs), expected)
        self.probe_seconds.append(time.perf_counter() - started)

    def _compare(self, found: torch.Tensor, expected: torch.Tensor) -> None:
        size, error = float(torch.linalg.vector_norm(expected)), float(torch.dist(found, expected))
        if not math.isfinite(size):
            raise InputError(f"{self.name} gives NaN or infinity with the adapter. {DIVERGED}")
        if not error <= TOLERANCE * size:
            share = error / size if size else math.inf
            raise RunError(
                f"The merged {self.name} differs from base plus adapter by {share:.1e} of "
                "its output, so PEFT does not merge this layer rightly. Nothing was written."
            )

    def _inputs(self) -> torch.Tensor:
        base = self.base
        if isinstance(self.layer, lora.ParamWrapper):
            # Experts take routing as input. Ask for the weights that their forward would see.
            names = [name for name, _ in base.named_parameters()]
            width = max(parameter.shape[-1] for parameter in base.parameters())

            def forward(x: torch.Tensor) -> torch.Tensor:
                weights = (getattr(base, name) for name in names)
                return torch.cat([(w @ x[: w.shape[-1]]).flatten() for w in weights])

            base.forward = forward
            shape: tuple[int, ...] = (width, PROBES)
        elif isinstance(base, nn.Embedding):
            return torch.arange(len(base.weight), device=self.device)
        elif isinstance(base, nn.Linear | Conv1D):
            count = self._probe_count(*base.weight.shape)
            shape = (count, base.nx if isinstance(base, Conv1D) else base.in_features)
        else:
            spans = (k * d for k, d in zip(base.kernel_size, base.dilation, strict=True))
            shape = (PROBES, base.in_channels, *spans)
        return self._random(*shape)

    def _random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(self.device)

    @staticmethod
    def _probe_count(*sides: int) -> int:
        """A head with one output needs more inputs, or its answers may all be near zero."""
        return PROBES if min(sides) > 8 else 8 * PROBES

    @staticmethod
    def _answer(module: nn.Module, inputs: torch.Tensor) -> torch.Tensor:
        answer = module(inputs)
        return answer[0] if isinstance(answer, tuple) else answer
