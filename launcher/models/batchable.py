"""The best way of batching that leaves each example as it is alone. The model itself is tested."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from launcher.models.batcher import Batcher
from launcher.models.packing import Packing
from launcher.models.precision import rounding
from launcher.runs.batching import Batching

Outputs = Callable[[Sequence[np.ndarray]], tuple[Sequence[Tensor], Packing]]
"""Runs sequences as one micro-batch. Gives a row for each token of each, and the packing."""

_PACKABLE = {"full_attention", "sliding_attention", "mlp", "moe"}
_BOUNDARIES = ("seq_idx", "cu_seq_lens_q")
_alone = ContextVar("alone", default=False)


@contextmanager
def without_votes() -> Iterator[None]:
    """For the checks, which rank 0 may run while the other ranks wait for it."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


class Probe:
    """Every rank takes the same passes, and they vote, because sharded ranks must stay in step."""

    def __init__(self, batcher: Batcher, outputs: Outputs, dtype: torch.dtype) -> None:
        self.batcher, self.outputs, self.dtype = batcher, outputs, dtype
        vocabulary = batcher.language.config.vocab_size
        tokens = 4 + np.random.RandomState(0).randint(vocabulary // 2, size=86)
        # The lengths are primes, so that each ends in the middle of a block of any size.
        self.short, self.example, *self.neighbours = np.split(tokens, [7, 24, 55])

    @cached_property
    def expected(self) -> Tensor:
        """For `example`, from the model as it was loaded."""
        return self.outputs([self.example])[0][0]

    def choose(self) -> Batching:
        """Leaves the batcher in the mode that it returns."""
        reason = self._against_company()
        if reason is None:
            _ = self.expected
            if (reason := self._against_packing() or self._try_packing()) is None:
                return Batching(mode="packed")
            self.batcher.attention.forget()
            if self._try_padding():
                return Batching(mode="padded", reason=reason)
            reason = "padding or other examples would change an example's result"
        self.batcher.use("single")
        return Batching(mode="single", reason=reason)

    def alike(self, found: Tensor, expected: Tensor) -> bool:
        if found.shape != expected.shape or not found.isfinite().all():
            return False
        # The median, because rounding may send the odd token to another expert.
        error = ((found - expected).norm(dim=1) / expected.norm(dim=1)).median()
        return bool(error <= rounding(self.dtype))

    def everywhere(self, holds: bool) -> bool:
        if _alone.get() or not dist.is_initialized():
            return holds
        votes = torch.tensor(int(holds), device=self.expected.device)
        dist.all_reduce(votes, dist.ReduceOp.MIN)
        return bool(votes)

    def _against_company(self) -> str | None:
        """What would show only in longer examples or fuller batches than those tried here."""
        if not self.batcher.own_lengths.complete:
            return "its position encoding depends on the longest example"
        for module in self.batcher.language.modules():
            if getattr(module, "expert_capacity", None) or getattr(module, "capacity_factor", None):
                return "its experts drop tokens when a batch fills them"
        return None

    def _against_packing(self) -> str | None:
        batcher, language = self.batcher, self.batcher.language
        if others := batcher.layer_types - _PACKABLE - batcher.recurrent:
            return f"it has layers of type {min(others)}"
        if getattr(language.config, "attn_temperature_tuning", False):
            return "it scales attention by a token's place in the row"
        if batcher.recurrent:  # Few hybrids declare what follows, so the trial alone decides.
            return None
        if not (language.is_backend_compatible() or batcher.model.is_backend_compatible()):
            return "its attention cannot be replaced"
        if "position_ids" not in inspect.signature(language.forward).parameters:
            return "it takes no positions"
        return None

    def _try_packing(self) -> str | None:
        batcher = self.batcher
        batcher.use("packed")
        # The plain ways come first. A fused one may give a weight of 0 to a neighbour's NaN.
        batcher.attention.forget()
        with _refusals(batcher) as refused:
            (found,), packing = self._beside_nan([self.example])
            if not self.everywhere(not refused):
                return (
                    f"its {min(batcher.recurrent)} layers keep packed examples apart only with "
                    "optional GPU kernels"
                )
        if batcher.recurrent:
            (found,) = self._unless_false_alarm([self.example], [found])
        if not self.everywhere(self.alike(found, self.expected)):
            return "packed examples would influence each other"
        if packing.ignored:  # It may matter only in longer examples, or once it is trained.
            return f"its attention takes its own {min(packing.ignored)}"
        window = _declared_window(batcher)
        if window and not (packing.causal and window in packing.windows):
            return "its sliding window exists only as a mask"
        return None if _alone.get() else self._try_attention()

    def _try_attention(self) -> str | None:
        """Each way is held against the definition, and then a fused one against the model."""
        attention = self.batcher.attention
        if reason := attention.admit(self.everywhere):
            return reason
        if not attention.is_plain:
            (_, found), _ = self.outputs([self.neighbours[0], self.example])
            if not self.everywhere(self.alike(found, self.expected)):
                attention.refuse("the model's outputs with it differ from its own")
        return None

    def _try_padding(self) -> bool:
        self.batcher.use("single")
        examples = [self.short, self.example]
        expected = [self.outputs([self.short])[0][0], self.expected]
        for masked in [False, True] if self.batcher.causal else [True]:
            self.batcher.use("padded", masked)
            found = self._unless_false_alarm(examples, self._beside_nan(examples)[0])
            pairs = list(zip(found, expected, strict=True))
            # A layer that looks only a little ahead changes just the last tokens.
            ends = any(self.alike(own[-1:], alone[-1:]) for own, alone in pairs)
            if self.everywhere(ends and self.alike(torch.cat(list(found)), torch.cat(expected))):
                return True
        return False

    def _beside_nan(self, examples: list[np.ndarray]) -> tuple[Sequence[Tensor], Packing]:
        """After a longer example that is NaN. Any leak carries that, however weak it is."""
        first = self.neighbours[0]

        def poison(module: nn.Module, inputs: object, embedded: Tensor) -> Tensor:
            embedded = embedded.clone()
            if embedded.ndim == 3:  # Wrappers also look up single tokens.
                embedded[0, : len(first)] = torch.nan
            return embedded

        with self.batcher.model.get_input_embeddings().register_forward_hook(poison):
            outputs, packing = self.outputs([first, *examples])
        return outputs[1:], packing

    def _unless_false_alarm(
        self, examples: list[np.ndarray], found: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        """A kernel that ends a state by multiplying it with zero lets only NaN through.

        Then the examples must come out the same, bit for bit, after two different neighbours.
        """
        if self.everywhere(all(one.isfinite().all() for one in found)):
            return found
        one, other = (self.outputs([first, *examples])[0][1:] for first in self.neighbours)
        return one if all(map(torch.equal, one, other)) else found


@contextmanager
def _refusals(batcher: Batcher) -> Iterator[list[Exception]]:
    """Without its kernels, a recurrent layer raises when it is given boundaries.

    That is caught within the layer, since an engine's hooks must see every module end.
    """
    refused: list[Exception] = []

    def guarded(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return forward(*args, **kwargs)
        except Exception as error:  # A kernel may raise anything.
            if not kwargs.keys() & set(_BOUNDARIES):
                raise
            refused.append(error)
        return forward(*args, **{key: kwargs[key] for key in kwargs if key not in _BOUNDARIES})

    modules = batcher.language.modules() if batcher.recurrent else ()
    mixers = [one for one in modules if any(isinstance(c, nn.Conv1d) for c in one.children())]
    earlier = [vars(mixer).get("forward") for mixer in mixers]
    for mixer in mixers:
        vars(mixer)["forward"] = partial(guarded, mixer.forward)
    try:
        yield refused
    finally:
        for mixer, forward in zip(mixers, earlier, strict=True):
            del mixer.forward
            if forward:
                vars(mixer)["forward"] = forward


def _declared_window(batcher: Batcher) -> int | None:
    sliding = not batcher.layer_types or any("sliding" in kind for kind in batcher.layer_types)
    return getattr(batcher.language.config, "sliding_window", None) if sliding else None
