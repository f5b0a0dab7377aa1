"""Two parts of a model go by the length of the whole batch. Here they get each example's own.

`longrope` and `dynamic` RoPE take their frequencies from the batch's last position, and an
indexer's top-k breaks ties in a way that depends on how many candidates there are.
"""

import inspect
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from launcher.models.transfer import on_device

_SCALED = ("dynamic", "longrope")


class OwnLengths:
    def __init__(self, model: PreTrainedModel) -> None:
        config = model.config.get_text_config()
        self._scaled = [part for part in _parts(config) if part.get("rope_type") in _SCALED]
        self._config = config
        self._lengths: Sequence[int] = ()
        self._owners: Tensor | None = None
        self._modes = ExitStack()
        # A rotary module may know better than the config, as with a fixed NTK `alpha`.
        rotaries = [module for module in model.modules() if hasattr(module, "rope_type")]
        self.complete = bool(rotaries) or not self._scaled
        """False if a model's own code scales its positions out of reach."""
        for module in filter(_is_scaled, rotaries):
            self.complete &= "position_ids" in inspect.signature(module.forward).parameters
            module.register_forward_hook(self._rotate, with_kwargs=True)
        for module in model.modules():
            if _selects_keys(type(module)):
                module.register_forward_pre_hook(self._enter_indexer)
                module.register_forward_hook(self._leave_indexer, always_call=True)

    def scaling(self, length: int) -> Hashable:
        """Examples for which this is equal have the same RoPE frequencies."""
        unscaled = getattr(self._config, "max_position_embeddings", 0)
        return tuple(
            max(length, unscaled)
            if part["rope_type"] == "dynamic"
            else length > part.get("original_max_position_embeddings", unscaled)
            for part in self._scaled
        )

    @contextmanager
    def of(self, lengths: Sequence[int], owners: Tensor) -> Iterator[None]:
        """`owners` has the shape of the input ids, and gives each token's example."""
        self._lengths, self._owners = lengths, owners
        try:
            yield
        finally:
            if not torch.is_grad_enabled():  # Otherwise the backward pass may run layers again.
                self._lengths, self._owners = (), None

    def _rotate(self, rotary: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        call, owners = inspect.signature(rotary.forward).bind(*args, **kwargs), self._owners
        positions = call.arguments.get("position_ids")
        if owners is None or positions is None or positions.shape[-1] != owners.shape[1]:
            return output

        def at(positions: Tensor) -> tuple[Tensor, ...]:
            call.arguments["position_ids"] = positions
            result = rotary.forward(*call.args, **call.kwargs)
            return result if isinstance(result, tuple) else (result,)

        scalings = [self.scaling(length) for length in self._lengths]
        start, merged = torch.zeros_like(positions[..., :1]), None
        for scaling in dict.fromkeys(scalings):
            members = [one == scaling for one in scalings]
            last = max(n for n, member in zip(self._lengths, members, strict=True) if member) - 1
            at(start)  # Dynamic RoPE keeps a long row's frequencies until it sees a short one.
            extended = at(torch.cat([positions.clamp(max=last), start + last], -1))
            own = [part[:, :-1] for part in extended]
            where = on_device(members, owners.device).bool()[owners, None]
            merged = [torch.where(where, *pair) for pair in zip(own, merged or own, strict=True)]
        assert merged
        return tuple(merged) if isinstance(output, tuple) else merged[0]

    def _enter_indexer(self, indexer: nn.Module, args: Any) -> None:
        if len(set(self._lengths)) > 1:
            group = getattr(indexer, "compress_ratio", getattr(indexer, "compress_rate", 1))
            self._modes.enter_context(_OwnTopK([math.ceil(n / group) for n in self._lengths]))

    def _leave_indexer(self, *_: Any) -> None:
        self._modes.close()


class _OwnTopK(TorchFunctionMode):
    """Each row of a padded batch chooses among as many candidates as it would have alone."""

    def __init__(self, candidates: list[int]) -> None:
        super().__init__()
        self.candidates = candidates

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in (torch.topk, Tensor.topk):
            return result
        scores, widest = args[0], max(self.candidates)
        if (len(scores), scores.shape[-1]) != (len(self.candidates), widest):
            return result
        values, indices = (part.clone() for part in result)
        for row, count in enumerate(self.candidates):
            if values.shape[-1] < count < widest:
                own = func(scores[row : row + 1, ..., :count], *args[1:], **(kwargs or {}))
                values[row], indices[row] = own.values[0], own.indices[0]
        return type(result)((values, indices))


def _selects_keys(kind: type) -> bool:
    """An indexer, or attention that takes the top-k itself."""
    if not kind.__name__.endswith("Attention"):
        return kind.__name__.endswith("Indexer")
    methods = [inspect.unwrap(one) for one in vars(kind).values() if inspect.isfunction(one)]
    return any("topk" in method.__code__.co_names for method in methods)


def scales_positions(model: nn.Module) -> bool:
    """Whether its RoPE frequencies depend on the last position that a pass sees."""
    return any(_is_scaled(module) for module in model.modules() if hasattr(module, "rope_type"))


def unscaled_positions(model: PreTrainedModel) -> int | None:
    """Up to this many tokens its RoPE frequencies are fixed. None if they always are."""
    if not scales_positions(model):
        return None
    config = model.config.get_text_config()
    most = config.max_position_embeddings
    return int(min((p.get("original_max_position_embeddings") or most) for p in _parts(config)))


def _parts(config: Any) -> list[dict[str, Any]]:
    rope = getattr(config, "rope_parameters", None) or {}
    return [part for part in (rope, *rope.values()) if isinstance(part, dict)]


def _is_scaled(rotary: Any) -> bool:
    kinds = rotary.rope_type.values() if isinstance(rotary.rope_type, dict) else [rotary.rope_type]
    return any(kind in _SCALED for kind in kinds)
