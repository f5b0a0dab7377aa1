"""How several examples lie in one row, and which architectures can take such a row."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import PreTrainedModel

from launcher.models.transfer import on_device


@dataclass
class Packing:
    """Given to the model as the keyword `packing`, which it hands on to every attention layer."""

    lengths: list[int]
    """Of each example's stretch of the row."""
    causal: bool = True
    contexts: list[int] = field(default_factory=list)
    """Of the whole examples. They are longer where their beginning lies in another's stretch."""
    places: Tensor | None = None
    """Where in the row the whole examples' tokens are, unless no beginning is shared."""
    windows: set[int | None] = field(default_factory=set)
    """The sliding windows that the layers asked for."""
    _edges: tuple[Tensor, Tensor] | None = None

    def __post_init__(self) -> None:
        self.contexts = self.contexts or self.lengths

    @classmethod
    def sharing(
        cls, examples: Sequence[np.ndarray], device: torch.device
    ) -> tuple["Packing", np.ndarray, np.ndarray]:
        """A row that holds each common beginning once, since a token sees only those before it.

        Of the examples' tokens end to end: which stay in the row, and each one's place there.
        """
        contexts = np.array([len(ids) for ids in examples])
        starts, lengths = np.cumsum(contexts) - contexts, contexts.copy()
        sources = np.arange(contexts.sum())
        # In sorted order, no earlier example has more in common with one than its neighbour.
        order = sorted(range(len(examples)), key=lambda number: examples[number].tobytes())
        for earlier, later in pairwise(order):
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

    def edges(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """The running sums of `lengths` and `contexts`, from 0, made once for all layers."""
        if self._edges is None:
            own, whole = (np.cumsum([0, *sizes]) for sizes in (self.lengths, self.contexts))
            self._edges = on_device(own, device).int(), on_device(whole, device).int()
        return self._edges


def obstacle(model: PreTrainedModel) -> str | None:
    """What the architecture itself says against packing."""
    config = model.config.get_text_config()
    layer_types = set(getattr(config, "layer_types", None) or ())
    if others := layer_types - {"full_attention", "sliding_attention"}:
        return f"it has layers of type {min(others)}"
    if not model.is_backend_compatible():
        return "its attention cannot be replaced"
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = {part.get("rope_type") for part in (rope, *rope.values()) if isinstance(part, dict)}
    if kinds & {"dynamic", "longrope"}:
        return "its position encoding depends on the longest example"
    return None


def poisoned(model: PreTrainedModel, tokens: int) -> RemovableHandle:
    """Make the row's first tokens NaN. Any leak, however weak and in whatever dtype, carries it."""

    def poison(module: nn.Module, inputs: object, embedded: Tensor) -> Tensor:
        embedded = embedded.clone()
        embedded[:, :tokens] = torch.nan
        return embedded

    handle: RemovableHandle = model.get_input_embeddings().register_forward_hook(poison)
    return handle


def declared_window(model: PreTrainedModel) -> int | None:
    config = model.config.get_text_config()
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"]
    return getattr(config, "sliding_window", None) if "sliding_attention" in layer_types else None
