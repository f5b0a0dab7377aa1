"""torch's variable-length FlashAttention: one call for the whole row, on NVIDIA and AMD GPUs."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from launcher.compat.flash_attention import VariableLength
from launcher.models.attention.way import Kind, Way, of_one_width, sink_gradient
from launcher.models.packing import Packing
from launcher.models.transfer import on_device

_WIDEST = 256


def attend(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, kind: Kind, packing: Packing
) -> Tensor:
    if torch.version.hip and packing.places is not None:
        # AMD's kernel lays a window along the diagonal that starts at the first key. That is the
        # right one only where each key has a query.
        whole, own = packing.once("unshared", lambda: _unshared(packing, kind.device))
        return attend(packing.whole(query), key, value, sinks, kind, whole).index_select(0, own)
    attended: Tensor = _Flash.apply(*of_one_width(query, key, value), sinks, kind, packing)
    return attended if attended.shape[-1] == kind.value_width else attended[..., : kind.value_width]


def _unshared(packing: Packing, device: torch.device) -> tuple[Packing, Tensor]:
    """The whole examples, and where among their tokens those of the row are."""
    return Packing(packing.contexts), on_device(packing.own_keys(), device)


class _Flash(torch.autograd.Function):
    """The kernel knows no sinks, and takes no gradient for its log-sum-exp.

    But its backward pass rebuilds the weights as exp(score - logsumexp). Given the log-sum-exp and
    the output with the sinks in them, it is exact for attention with sinks.
    """

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        kind: Kind,
        packing: Packing,
    ) -> Tensor:
        longest = max(packing.lengths), max(packing.contexts)
        window = kind.window if kind.window and kind.window < longest[1] else None
        kernel = VariableLength(
            packing.edges(kind.device), longest, kind.scale, kind.causal, window
        )
        attended, logsumexp, state = kernel.forward(query, key, value)
        if sinks is not None:
            with_sinks = torch.logaddexp(logsumexp, sinks.float()[:, None])
            attended.mul_(_by_token((logsumexp - with_sinks).exp(), packing)[..., None])
            logsumexp = with_sinks
        ctx.save_for_backward(query, key, value, attended, logsumexp, sinks)
        ctx.kernel, ctx.state, ctx.packing = kernel, state, packing
        return attended

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, attended, logsumexp, sinks = ctx.saved_tensors
        of_inputs = ctx.kernel.backward(gradient, *inputs, attended, logsumexp, ctx.state)
        of_sinks = None
        if ctx.needs_input_grad[3]:
            of_sinks = sink_gradient(sinks, _by_token(logsumexp, ctx.packing), attended, gradient)
        return *of_inputs, of_sinks, None, None


def _by_token(values: Tensor, packing: Packing) -> Tensor:
    """To (tokens, heads) from (heads, tokens), or from older ROCm's (examples, heads, longest)."""
    if values.ndim == 2:
        return values.T

    def where() -> Tensor:
        examples = np.repeat(np.arange(len(packing.lengths)), packing.lengths)
        places = np.concatenate([np.arange(length) for length in packing.lengths])
        return on_device(np.stack([examples, places]), values.device)

    examples, places = packing.once("padded places", where)
    return values[examples, :, places]


def _takes(kind: Kind) -> bool:
    return kind.half and kind.softcap is None and max(kind.width, kind.value_width) <= _WIDEST


def is_modern_gpu(device: torch.device) -> bool:
    """Ampere or newer. Which of AMD's GPUs a build of torch serves, only a trial tells."""
    if device.type != "cuda":
        return False
    return bool(torch.version.hip) or torch.cuda.get_device_capability(device) >= (8, 0)


FLASH = Way("FlashAttention", attend, _takes, is_modern_gpu)
