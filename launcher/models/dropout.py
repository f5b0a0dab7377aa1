"""An adapter's dropout, with masks that do not depend on how examples are batched.

Each token has a key, made of the seed, the step and its text. Each input of an adapted layer has
one, made of the layer's name. An element is kept if the product of the two keys, in 32 bits, is
large enough (multiply-shift hashing). So a mask is never stored, and is the same on any device.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from launcher.models.transfer import on_device

T = TypeVar("T")


@dataclass
class _MicroBatch:
    """Not a context variable, since a GPU's backward pass runs in a thread of its own."""

    seed: int = 0
    """The step's."""
    keys: Tensor | None = None
    """Of the tokens that are going through the model."""
    calls: dict[int, Tensor] = field(default_factory=dict)
    """The keys of each call of the model so far, by the seed that torch had during that call."""


_now = _MicroBatch()


def begin(seed: int) -> None:
    """Before each micro-batch is made, with a seed that is the same for the whole step."""
    _now.seed = seed % 2**64
    _now.calls.clear()


def token_keys(texts: Sequence[np.ndarray], causal: bool) -> np.ndarray:
    """For the texts' tokens, end to end, as int32.

    With `causal`, a key follows from the text up to its token alone, so that a prefix which
    several examples share can still be computed once.
    """
    sizes = np.array([len(text) for text in texts])
    ends = sizes.cumsum()
    positions = np.arange(ends[-1]) - np.repeat(ends - sizes, sizes)
    tokens = (np.concatenate(texts).astype(np.int64) + (positions << 32)).view(np.uint64)
    sums = np.append(np.uint64(0), _mixed(_mixed(tokens) ^ np.uint64(_now.seed)).cumsum())
    before = np.repeat(sums[ends - sizes], sizes)
    prefixes = sums[1:] - before
    return _keys(prefixes if causal else prefixes ^ _mixed(np.repeat(sums[ends], sizes) - before))


@contextmanager
def of_tokens(keys: Tensor | None) -> Iterator[None]:
    """Around a call of the model. `keys` has the shape of its `input_ids`.

    A layer that is recomputed runs after this has ended, but with torch's generator as it was. So
    the call gets a seed of its own, by which such a layer finds its keys.
    """
    if keys is None:
        yield
        return
    if torch.is_grad_enabled():
        _now.calls[torch.initial_seed()] = keys
    try:
        with _using(keys):
            yield
    finally:
        torch.default_generator.manual_seed(hash((torch.initial_seed(), 1)))


def for_rows(function: Callable[..., T], rows: slice | Tensor) -> Callable[..., T]:
    """For a function that is given only these of the present tokens, counted as if flat.

    It may be called later, as in the backward pass.
    """
    keys = _present_keys()
    return function if keys is None else partial(_call_with, keys.reshape(-1)[rows], function)


def _call_with(keys: Tensor, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    with _using(keys):
        return function(*args, **kwargs)


@contextmanager
def _using(keys: Tensor) -> Iterator[None]:
    earlier, _now.keys = _now.keys, keys
    try:
        yield
    finally:
        _now.keys = earlier


def _present_keys() -> Tensor | None:
    return _now.calls.get(torch.initial_seed()) if _now.keys is None else _now.keys


def _mixed(values: np.ndarray) -> np.ndarray:
    """The output function of SplitMix64."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def _keys(values: np.ndarray) -> np.ndarray:
    """Odd, so that a product with one loses no bits."""
    keys: np.ndarray = (_mixed(values) >> np.uint64(32)).astype(np.uint32).view(np.int32) | 1
    return keys


class Mask(NamedTuple):
    """What a mask is made of."""

    rows: Tensor
    """As (rows, 1)."""
    columns: Tensor
    p: float


def kept(rows: Tensor, columns: Tensor, p: float, dtype: torch.dtype) -> Tensor:
    """A `Mask` as ones and zeros."""
    return (rows * columns).ge_(int(p * 2**32) - 2**31).to(dtype)


class TokenDropout(nn.Module):
    """In place of torch's dropout. Rows that are not known as tokens share one mask a step."""

    def __init__(self, p: float, name: str, by_token: bool = True) -> None:
        super().__init__()
        self.p, self.salt, self.by_token = p, _hashed(name), by_token
        self._columns: Tensor | None = None

    def mask(self, shape: Sequence[int], device: torch.device) -> Mask:
        """For inputs of this shape, as rows."""
        *leading, width = shape
        columns = self._columns
        if columns is None or (len(columns), columns.device) != (width, device):
            numbers = np.arange(width, dtype=np.uint64) + np.uint64(self.salt)
            columns = self._columns = on_device(torch.from_numpy(_keys(numbers)), device)
        keys, count = _present_keys(), math.prod(leading)
        if not self.by_token or keys is None or keys.numel() != count:
            common = int(_keys(np.array([_now.seed], np.uint64))[0])
            keys = torch.full((count,), common, dtype=torch.int32, device=device)
        return Mask(keys.reshape(-1, 1), columns, self.p)

    def forward(self, inputs: Tensor) -> Tensor:
        if not self.training:
            return inputs
        outputs: Tensor = _Dropout.apply(inputs, self.mask(inputs.shape, inputs.device))
        return outputs

    def extra_repr(self) -> str:
        return f"p={self.p}"


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, mask: Mask) -> Tensor:
        ctx.mask = mask
        return _dropped(inputs, mask)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return _dropped(grads[0], ctx.mask), None


def _dropped(values: Tensor, mask: Mask) -> Tensor:
    return kept(*mask, values.dtype).view(values.shape).mul_(values).div_(1 - mask.p)


class _BlockDropout(nn.Module):
    """BOFT drops blocks of its weights, for all tokens alike. They are drawn once a step."""

    def __init__(self, draw: nn.Module, name: str) -> None:
        super().__init__()
        self.draw, self.salt = draw, _hashed(name)

    def forward(self, blocks: Tensor) -> Tensor:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(hash((self.salt, _now.seed)))
            dropped: Tensor = self.draw(blocks)
        return dropped


def _hashed(name: str) -> int:
    return xxhash.xxh3_64_intdigest(name.encode())


def install(model: nn.Module) -> None:
    """Replace the dropout of a model's adapters."""
    for name, layer in list(model.named_modules()):
        children: dict[str, Any] = dict(layer.named_children())
        for adapter, own in list(children.get("lora_dropout", {}).items()):
            linear = (
                adapter in children["lora_A"] and type(children["lora_A"][adapter]) is nn.Linear
            )
            if linear and type(own) is nn.Dropout:
                ours = TokenDropout(own.p, name, _sees_tokens(model, name))
                children["lora_dropout"][adapter] = ours.train(own.training)
        for adapter, own in list(children.get("boft_dropout", {}).items()):
            if not isinstance(own, nn.Identity | _BlockDropout):
                children["boft_dropout"][adapter] = _BlockDropout(own, name).train(own.training)


def _sees_tokens(model: nn.Module, name: str) -> bool:
    """Other rows may be as many as the tokens by chance, which must not change their masks.

    An expert gets the tokens that were routed to it. DeBERTa also projects its relative positions.
    """
    *path, own = name.split(".")
    parent = model.get_submodule(".".join(path))
    positions = own in ("pos_key_proj", "pos_query_proj") or (
        own in ("key_proj", "query_proj") and getattr(parent, "share_att_key", False)
    )
    return not (positions or "experts" in path)
