"""Taking a long row through an MLP in tiles, so that its wide tensors exist for one at a time.

Each tile is recomputed in the backward pass, and autograd adds up the tiles' gradients before an
engine sees them. Engines gather whole layers, so ranks need not have equally many tiles.
"""

import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from launcher.models import dropout
from launcher.models.precision import rounding
from launcher.sizing import chunks

_NAMES = re.compile(r"(shared_)?mlp|(block_sparse_)?moe|feed_forward|ffn")
_TRIED = 64
"""Tokens in the trial."""


def tile_mlps(layers: Iterable[nn.Module], warn: Callable[[str], None]) -> bool:
    """Whether there are any. Their `forward` stays as it is, fused or not."""
    classes: dict[type, type] = {}
    for layer in layers:
        for name, module in layer.named_children():
            if _NAMES.fullmatch(name):
                if type(module) not in classes:
                    classes[type(module)] = _tiling(type(module), warn)
                module.__class__ = classes[type(module)]
    return bool(classes)


def _tiling(plain: type[nn.Module], warn: Callable[[str], None]) -> type:
    """A subclass of the same name. It is tried at its first call, when its weights are at hand."""
    admitted: bool | None = None

    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal admitted
        whole = partial(plain.__call__, module)
        single = len(args) == 1 and not kwargs and isinstance(args[0], Tensor)
        if admitted is None:
            admitted = single and _takes_tokens_apart(module, whole, args[0])
            if not admitted:
                warn(
                    f"{plain.__name__} cannot be run in tiles, because a token's output depends on "
                    "more than that token. The result is the same, but long rows need more memory."
                )
        if admitted and single and args[0].shape[:-1].numel() > chunks.TILE:
            return _in_tiles(whole, args[0])
        return whole(*args, **kwargs)

    return type(plain.__name__, (plain,), {"__call__": call, "__module__": plain.__module__})


@torch.no_grad()
def _takes_tokens_apart(module: nn.Module, whole: Callable[[Tensor], Any], like: Tensor) -> bool:
    """A few tokens, repeated in another order, show a convolution and overfill any expert."""
    draw = torch.Generator().manual_seed(0)
    inputs = torch.randn(1, _TRIED, like.shape[-1], generator=draw).to(like)
    order = torch.randint(_TRIED - 3, _TRIED, (_TRIED,), generator=draw).to(like.device)
    modes = [(one, one.training) for one in module.modules()]
    module.eval()
    try:
        distinct, repeated = (_parts(whole(one)) for one in (inputs, inputs[:, order]))
        for found, expected in zip(repeated, distinct, strict=True):
            if expected is not None:
                expected = expected.index_select(_token_axis(expected, _TRIED), order).float()
                distance = float(torch.dist(found.float(), expected))
                if not distance <= rounding(found.dtype) * float(expected.norm()):
                    return False
    except torch.OutOfMemoryError:
        raise
    except Exception:  # A model's own code may raise anything, if it is not what it looks like.
        return False
    finally:
        for one, training in modes:
            one.training = training
    return True


def _in_tiles(whole: Callable[[Tensor], Any], hidden: Tensor) -> Any:
    leading = hidden.shape[:-1]
    tokens = leading.numel()
    size = -(-tokens // -(-tokens // chunks.TILE))
    tiles = hidden.reshape(1, tokens, -1).split(size, dim=1)
    # A checkpointed layer is recomputed only up to the last tensor that it saves. With all tiles
    # saved before any is computed, that is here, and tiling costs no further forward pass.
    saved = [_Saved.of(tile) for tile in tiles] if torch.is_grad_enabled() else []
    outputs = []
    for number, tile in enumerate(tiles):
        rows = slice(number * size, (number + 1) * size)
        function = dropout.for_rows(partial(_on_a_copy, whole), rows)
        if saved:
            with saved_tensors_hooks(partial(_pack, saved[number]), _unpack):
                outputs.append(checkpoint(function, tile, use_reentrant=False))
        else:
            outputs.append(function(tile))
    joined = [_joined(parts, size, leading) for parts in zip(*map(_parts, outputs), strict=True)]
    return joined[0] if isinstance(outputs[0], Tensor) else tuple(joined)


def _on_a_copy(whole: Callable[[Tensor], Any], tile: Tensor) -> Any:
    """Some routers add their noise in place."""
    return whole(tile.clone())


def _parts(outputs: Any) -> tuple[Any, ...]:
    """A mixture may also return its router's scores."""
    return outputs if isinstance(outputs, tuple) else (outputs,)


def _token_axis(output: Tensor, tokens: int) -> int:
    return [output.shape[:1], output.shape[:2]].index(
        torch.Size([tokens] if len(output) > 1 else [1, tokens])
    )


def _joined(parts: tuple[Any, ...], size: int, leading: torch.Size) -> Tensor | None:
    if parts[0] is None:
        return None
    axis = _token_axis(parts[0], size)
    whole = torch.cat(parts, axis)
    return whole.view(*leading, *whole.shape[2:]) if axis else whole


class _Saved(torch.autograd.Function):
    """Saves a tensor as an operation would, so that an enclosing checkpoint can drop it."""

    @staticmethod
    def of(tensor: Tensor) -> Tensor:
        """An empty tensor, whose `grad_fn` has the saved one."""
        holder: Tensor = _Saved.apply(torch.empty(0, requires_grad=True), tensor.detach())
        return holder

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, tensor: Tensor) -> Tensor:
        ctx.save_for_backward(tensor)
        return anchor.clone()


def _pack(holder: Tensor, tensor: Tensor) -> Tensor:
    """Besides the tile, older versions of torch's checkpoint save an empty tensor."""
    return holder if tensor.numel() else tensor.detach()


def _unpack(packed: Any) -> Tensor:
    tensor: Tensor = packed.grad_fn.saved_tensors[0] if packed.grad_fn else packed
    return tensor
