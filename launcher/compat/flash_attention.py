"""torch's private operators for variable-length FlashAttention.

They are the same from 2.9 on. The public `varlen_attn` has a scale and a window only from 2.11,
hands some rows to cuDNN from 2.14, and its backward pass cannot be given another log-sum-exp.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class VariableLength:
    """One call's settings. Tensors are (tokens, heads, width), and may share key heads."""

    edges: tuple[Tensor, Tensor]
    """The running sums of the examples' queries and of their keys, from 0, as int32."""
    longest: tuple[int, int]
    scale: float
    causal: bool
    window: int | None

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Any]:
        """The output, the log-sum-exp of each query's scores, and a state for `backward`."""
        import torch

        attended, logsumexp, *state, _ = torch.ops.aten._flash_attention_forward(
            *map(_dense_rows, (query, key, value)), *self._arguments(), False, **self._keywords()
        )
        return attended, logsumexp, state

    def backward(
        self,
        gradient: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attended: Tensor,
        logsumexp: Tensor,
        state: Any,
    ) -> tuple[Tensor, Tensor, Tensor]:
        import torch

        tensors = map(_dense_rows, (gradient, query, key, value, attended))
        gradients: tuple[Tensor, Tensor, Tensor] = torch.ops.aten._flash_attention_backward(
            *tensors, logsumexp.contiguous(), *self._arguments(), *state, **self._keywords()
        )
        return gradients

    def _arguments(self) -> tuple[Any, ...]:
        # The lengths are only bounds. At 1 the kernel takes a branch that is made for decoding.
        return *self.edges, *(max(length, 2) for length in self.longest), 0.0, self.causal

    def _keywords(self) -> dict[str, Any]:
        if self.window is None:  # Older ROCm builds would take -1 for a window's size.
            return {"scale": self.scale}
        return {"scale": self.scale, "window_size_left": self.window - 1, "window_size_right": 0}


def _dense_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()
