"""The base's files under the model's own names, which transformers derives on loading."""

from dataclasses import dataclass, field, replace

import torch
import transformers
from transformers import PreTrainedModel

from launcher.compat.transformers import CHANGED, Match, convert, convert_back, match_keys
from launcher.merging.tensors import ALL, ANEW, Buffers, Stored, blocks, cut
from launcher.models.dequantizing import QuantizedTensor, transposed_keys


@dataclass(eq=False)
class Fusion:
    """Stored tensors that are joined or split on loading, as a layer's experts are."""

    first_name: str
    matches: list[Match] = field(default_factory=list)
    names: list[str] = field(default_factory=list)

    @property
    def keys(self) -> list[str]:
        return [match.key for match in self.matches]


class Checkpoint:
    def __init__(self, stored: dict[str, Stored], model: PreTrainedModel) -> None:
        self.stored, self.model = _as_the_model_has_them(stored, model), model
        state = model.state_dict(keep_vars=True)
        self.shapes = {name: tuple(tensor.shape) for name, tensor in state.items()}
        self.keys: dict[str, str] = {}
        self.fusions: dict[str, Fusion] = {}
        self.why_unmatched: str | None = None
        """Set if only transformers, by loading the model, can tell where the tensors go."""
        shared: dict[int, list[str]] = {}
        for name, tensor in state.items():
            shared.setdefault(id(tensor), []).append(name)
        self.ties = {name: names for names in shared.values() for name in names}
        """For each name, all names of the same tensor."""
        try:
            self._match_keys()
        except CHANGED:
            self._match_equal_keys()

    def _match_keys(self) -> None:
        for match in match_keys(self.model, self.stored):
            if match.converter is None:
                self.keys[match.name] = match.key
            else:
                self.fusions.setdefault(match.name, Fusion(match.name)).matches.append(match)
        for fusion in list(self.fusions.values()):
            fusion.names = list(self.fuse(fusion, self.placeholders(fusion)))
            self.fusions |= dict.fromkeys(fusion.names, fusion)

    def _match_equal_keys(self) -> None:
        """Without transformers' own matching. That is enough where it renames and fuses nothing."""
        self.fusions = {}
        self.keys = {name: name for name in self.shapes if name in self.stored}
        if self.stored.keys() - self.keys.keys():
            self.why_unmatched = (
                f"transformers {transformers.__version__} does not tell how it renames tensors"
            )

    def placeholders(self, fusion: Fusion) -> dict[str, torch.Tensor]:
        return {key: torch.empty(self.stored[key].shape, device="meta") for key in fusion.keys}

    def fuse(self, fusion: Fusion, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """From stored keys to the model's names."""
        return convert(self.model, fusion.matches, tensors)

    def unfuse(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """From the model's names to stored keys."""
        prefix = self.model.base_model_prefix + "."
        unfused = {}
        for key, tensor in convert_back(self.model, tensors).items():
            spellings = (key, key.removeprefix(prefix), prefix + key)
            unfused[next((k for k in spellings if k in self.stored), key)] = tensor
        return unfused

    def source(self, name: str) -> Stored | None:
        """A tied tensor is usually stored under one of its names only."""
        key = next((self.keys[n] for n in (name, *self.ties[name]) if n in self.keys), None)
        return self.stored[key] if key else None

    def holds(self, name: str) -> bool:
        if source := self.source(name):
            return name in self.fusions or source.shape == self.shapes[name]
        return name in self.fusions or bool(self.why_unmatched)

    def read(self, name: str, rows: slice = ALL, buffers: Buffers = ANEW) -> torch.Tensor:
        """In float32. Rows that the base lacks hold the mean of those it has, as after resizing."""
        if fusion := self.fusions.get(name):
            parts = {key: self.stored[key].read() for key in fusion.keys}
            return cut(self.fuse(fusion, parts)[name], rows).float()
        source, shape = self.source(name), self.shapes[name]
        if source and source.shape == shape:
            return buffers.cast("base", source.read(rows, buffers), torch.float32)
        start, stop, _ = rows.indices(shape[0])
        if source is None or source.shape[1:] != shape[1:]:
            return torch.zeros(stop - start, *shape[1:])
        old = source.read(slice(start, stop)).float()
        if len(old) == stop - start:
            return old
        mean = (
            sum(source.read(part).float().sum(0) for part in blocks(source.shape)) / source.shape[0]
        )
        return torch.cat([old, torch.as_tensor(mean).expand(stop - start - len(old), *shape[1:])])


def _as_the_model_has_them(stored: dict[str, Stored], model: PreTrainedModel) -> dict[str, Stored]:
    encoded = {
        key: one.place for key, one in stored.items() if isinstance(one.place, QuantizedTensor)
    }
    keys = transposed_keys(model, {key: one.stored for key, one in encoded.items()})
    turned = {key: replace(encoded[key], transposed=True) for key in keys}
    return stored | {key: Stored(stored[key].dtype, one.shape, one) for key, one in turned.items()}
