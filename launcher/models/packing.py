"""How several examples lie in one row."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from launcher.models.transfer import on_device

if TYPE_CHECKING:
    from launcher.models.attention.choice import Choice

Made = TypeVar("Made")


@dataclass
class Packing:
    """Given to the model as the keyword `packing`, which it hands on to every attention layer."""

    lengths: list[int]
    """Of each example's stretch of the row."""
    causal: bool = True
    contexts: list[int] = field(default_factory=list)
    """Of the whole examples. They are longer where their prefix lies in another's stretch."""
    places: Tensor | None = None
    """Where in the row the whole examples' tokens are, unless no prefix is shared."""
    windows: set[int | None] = field(default_factory=set)
    """The sliding windows that the layers asked for."""
    ignored: set[str] = field(default_factory=set)
    """The names of tensors that layers gave their attention, which had no effect."""
    choice: "Choice | None" = None
    """The model's ways of computing attention."""
    _made: dict[Hashable, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.contexts = self.contexts or self.lengths

    @classmethod
    def sharing(
        cls, examples: Sequence[np.ndarray], device: torch.device, kinds: Sequence[Hashable] = ()
    ) -> tuple["Packing", np.ndarray, np.ndarray]:
        """A row that holds each shared prefix once, since a token sees only those before it.

        Only examples of equal `kinds` share one.
        Of the examples' tokens end to end: which stay in the row, and each one's place there.
        """
        contexts = np.array([len(ids) for ids in examples])
        starts, lengths = np.cumsum(contexts) - contexts, contexts.copy()
        sources = np.arange(contexts.sum())
        # In sorted order, no earlier example has more in common with one than its neighbour.
        kinds = kinds or [None] * len(examples)
        groups = {kind: number for number, kind in enumerate(kinds)}
        order = sorted(
            range(len(examples)), key=lambda n: (groups[kinds[n]], examples[n].tobytes())
        )
        for earlier, later in pairwise(order):
            if kinds[earlier] != kinds[later]:
                continue
            both = min(contexts[earlier], contexts[later])
            differ = np.append(examples[earlier][:both] != examples[later][:both], True)
            common = int(differ.argmax())
            sources[starts[later] :][:common] = sources[starts[earlier] :][:common]
            lengths[later] -= common
        kept, places = np.unique(sources, return_inverse=True)
        present = lengths > 0
        packing = cls(lengths[present].tolist(), contexts=contexts[present].tolist())
        if packing.contexts != packing.lengths:
            packing.places = on_device(places[np.repeat(present, contexts)], device)
        return packing, kept, places

    def once(self, key: Hashable, make: Callable[[], Made]) -> Made:
        """What follows from the row alone is made once for all layers."""
        if key not in self._made:
            self._made[key] = make()
        made: Made = self._made[key]
        return made

    def edges(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """The running sums of `lengths` and `contexts`, from 0."""

        def summed(sizes: list[int]) -> Tensor:
            return on_device(np.cumsum([0, *sizes]), device).int()

        return self.once("edges", lambda: (summed(self.lengths), summed(self.contexts)))

    def whole(self, tensor: Tensor) -> Tensor:
        """From a value for each token of the row to one for each token of the whole examples."""
        if self.places is None:
            return tensor
        # In float32, because the backward pass adds up a term for each example that shares a token.
        return tensor.float().index_select(0, self.places).to(tensor)

    def own_keys(self) -> np.ndarray:
        """Where each token of the row is among those of the whole examples."""
        skipped = np.cumsum(self.contexts) - np.cumsum(self.lengths)
        return np.arange(sum(self.lengths)) + np.repeat(skipped, self.lengths)
