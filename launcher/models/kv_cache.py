"""Keys and values that grow in place. transformers copies all of them for every new token."""

from typing import Any

from torch import Tensor
from transformers import Cache, DynamicLayer

_ROOM = 64
"""Tokens to spare, and so the steps from one copy to the next."""


def grow_in_place(cache: Cache) -> None:
    """Only its plain layers, once they hold a prompt."""
    for layer in getattr(cache, "layers", ()):
        if type(layer) is DynamicLayer and layer.get_seq_length():
            layer.__class__ = _GrowingLayer


class _GrowingLayer(DynamicLayer):
    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.keys: Tensor = _appended(self.keys, keys)
        self.values: Tensor = _appended(self.values, values)
        return self.keys, self.values


def _appended(old: Tensor, new: Tensor) -> Tensor:
    """A view of the start of a longer tensor. Any other `old`, as after a reordering, is copied."""
    length, total = old.shape[-2], old.shape[-2] + new.shape[-2]
    whole: Tensor | None = getattr(old, "launcher_whole", None)
    if whole is None or whole.shape[-2] < total:
        whole = old.new_empty(*old.shape[:-2], total + _ROOM, old.shape[-1])
        whole[..., :length, :] = old
    whole[..., length:total, :] = new
    view = whole[..., :total, :]
    vars(view)["launcher_whole"] = whole
    return view
