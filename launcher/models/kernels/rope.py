"""Rotary position embeddings, of queries and keys at once. Only the angles are kept.

transformers has no module for this: attention calls a function of its model's file. A `Rope` stands
for that function, and has its name in the file while its attention module runs.
"""

import inspect
import sys
from collections.abc import Callable
from functools import cache, partial
from itertools import product
from types import ModuleType
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from launcher.compat.patching import replaced
from launcher.models.kernels.compiler import compiled
from launcher.models.kernels.kernel import Kernel
from launcher.models.trial import isolated, tensors_in

_FUNCTION = "apply_rotary_pos_emb"
_Angles = Literal["channels", "pairs", "pairs, then unused"]


class Rope(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def rope_of(module: nn.Module) -> Rope | None:
    """What this module calls to rotate, if it is an attention module that does."""
    file = _file_with_rotation(type(module).forward)
    return None if file is None or "forward" in vars(module) else Rope(getattr(file, _FUNCTION))


def route(attention: nn.Module, rope: Rope) -> None:
    attention.forward = partial(_attend_with, rope, attention)


@cache
def _file_with_rotation(forward: Callable[..., Any]) -> ModuleType | None:
    inner = inspect.unwrap(forward)
    if not (inspect.isfunction(inner) and _FUNCTION in inner.__code__.co_names):
        return None
    file = sys.modules.get(inner.__globals__["__name__"])
    return file if hasattr(file, _FUNCTION) else None


def _attend_with(rope: Rope, attention: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    forward = type(attention).forward
    with replaced(_file_with_rotation(forward), _FUNCTION, rope.forward):
        return forward(attention, *args, **kwargs)


class _RopeForm(NamedTuple):
    interleaved: bool
    """Whether a pair is two neighbouring channels. Otherwise they are half the width apart."""
    angles: _Angles
    """What the cosines and sines have a value for."""
    promotes: bool
    """Whether wider angles make the outputs wider too."""


def _takes(form: _RopeForm, module: nn.Module) -> bool:
    return isinstance(module, Rope) and _rope_agrees(form, module.function)


@cache
@isolated()
def _rope_agrees(form: _RopeForm, function: Callable[..., Any]) -> bool:
    """Random angles tell the forms apart, where real ones, which repeat, would not."""
    angles = torch.randn(2, 2, 5, 4 if form.angles == "pairs" else 8, dtype=torch.float32)
    for count, dtype in product((2, 1), (torch.float32, torch.bfloat16)):
        heads = torch.randn(count, 2, 3, 5, 8, dtype=dtype)
        try:
            expected = tensors_in(function(*heads, *angles))
        except Exception:  # It takes the other count of tensors, or is not what it looks like.
            continue
        found = tensors_in(_rope(form, None, *heads, *angles))
        if [(one.shape, one.dtype) for one in found] != [(x.shape, x.dtype) for x in expected]:
            return False
        if dtype != torch.float32:
            return True
        if not all(map(partial(torch.allclose, atol=1e-5), found, expected)):
            return False
    return False


def _rope(form: _RopeForm, module: object, *args: Any, unsqueeze_dim: int = 1, **more: Any) -> Any:
    """Takes one or two tensors of heads, and then the cosines and sines."""
    if more or len(args) not in (3, 4) or not all(isinstance(one, Tensor) for one in args):
        return None
    *heads, cos, sin = args
    if unsqueeze_dim not in (1, 2) or [one.ndim for one in args] != [4] * len(heads) + [3, 3]:
        return None
    # Tokens come before heads in memory, as the projections give them and attention wants them.
    heads = [one.transpose(unsqueeze_dim, 2) for one in heads]
    batch, length, _, width = heads[0].shape
    if any((*one.shape[:2], one.shape[3]) != (batch, length, width) for one in heads):
        return None
    if cos.shape != sin.shape or cos.shape[:2] not in ((1, length), (batch, length)):
        return None
    rotated = cos.shape[2] * (2 if form.angles == "pairs" else 1)
    if cos.requires_grad or sin.requires_grad or rotated % 2 or not 0 < rotated <= width:
        return None
    cos, sin = (one.expand(batch, -1, -1).flatten(0, 1).contiguous() for one in (cos, sin))
    outputs = _Rotation.apply(form, cos, sin, *(one.flatten(0, 1) for one in heads))
    shaped = [one.unflatten(0, (batch, length)).transpose(unsqueeze_dim, 2) for one in outputs]
    return tuple(shaped) if len(shaped) > 1 else shaped[0]


@compiled
def _rotated(
    interleaved: bool,
    angles: _Angles,
    back: bool,
    dtypes: tuple[torch.dtype, ...],
    cos: Tensor,
    sin: Tensor,
    *heads: Tensor,
) -> list[Tensor]:
    """Each tensor of heads is (tokens, heads, width). Going `back` applies the transpose."""
    pair, shape = (-1, (-1, 2)) if interleaved else (-2, (2, -1))
    cos, sin = cos[:, None], sin[:, None]
    width = cos.shape[-1] * (2 if angles == "pairs" else 1)
    if angles == "channels":
        cos, sin = cos.unflatten(-1, shape), sin.unflatten(-1, shape)
    else:
        cos, sin = cos[..., : width // 2].unsqueeze(pair), sin[..., : width // 2].unsqueeze(pair)
    signs = torch.arange(-1, 2, 2, dtype=sin.dtype, device=sin.device)
    sin = sin * (signs if interleaved else signs[:, None])
    sin = sin.flip(pair) if back else sin
    outputs = []
    for whole, dtype in zip(heads, dtypes, strict=True):
        pairs = whole[..., :width].unflatten(-1, shape)
        swapped = pairs.flip(pair).to(torch.promote_types(whole.dtype, cos.dtype))
        turned = swapped.mul_(sin).addcmul_(pairs, cos).flatten(-2).to(dtype)
        if width < whole.shape[-1]:
            turned = torch.cat([turned, whole[..., width:].to(dtype)], dim=-1)
        outputs.append(turned)
    return outputs


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, form: _RopeForm, cos: Tensor, sin: Tensor, *heads: Tensor) -> Any:
        ctx.form, ctx.dtypes = form, tuple(one.dtype for one in heads)
        ctx.save_for_backward(cos, sin)
        wider = tuple(torch.promote_types(dtype, cos.dtype) for dtype in ctx.dtypes)
        dtypes = wider if form.promotes else ctx.dtypes
        return tuple(_rotated(form.interleaved, form.angles, False, dtypes, cos, sin, *heads))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        settings = ctx.form.interleaved, ctx.form.angles, True, ctx.dtypes
        dense = (one.contiguous() for one in grads)
        return None, None, None, *_rotated(*settings, *ctx.saved_tensors, *dense)


_PAIRINGS: tuple[tuple[bool, _Angles], ...] = (
    (False, "channels"),  # Llama, Qwen, Gemma, Phi.
    (False, "pairs"),  # gpt-oss.
    (True, "channels"),  # Cohere.
    (True, "pairs, then unused"),  # GLM, ERNIE.
)
ROPES = tuple(
    Kernel("rope", partial(_takes, form), partial(_rope, form), any_arguments=True)
    for form in (_RopeForm(*one, promotes) for one in _PAIRINGS for promotes in (True, False))
)
