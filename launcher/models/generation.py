"""Generating answers. An answer depends on its prompt and its seed, and not on its batch.

transformers' `generate` prepares each model's inputs and cache. The tokens are chosen here, and a
row that has ended leaves the batch. A prompt that several rows have is read once.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Cache, GenerationConfig, PreTrainedModel

from launcher import events
from launcher.artifacts import kinds
from launcher.models import towers
from launcher.models.kv_cache import grow_in_place
from launcher.models.lengths import scales_positions, unscaled_positions
from launcher.models.precision import autocast, rounding

_SCORES_AT_ONCE = 2**28
"""Of one layer's attention: 1 GiB in float32."""
_PADDING_ON_A_CPU = 512
"""The most in a batch, in tokens. More costs a CPU more than the steps of a further batch."""


@dataclass(frozen=True)
class Prompt:
    ids: Sequence[int]
    most: int
    """The most tokens in its answer."""
    seed: int = 0


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0
    """0 is greedy."""
    top_p: float = 1


class Sampled(NamedTuple):
    ids: list[int]
    has_ended: bool
    entropy: float
    """Summed over the distributions that its tokens were drawn from. 0 if they were greedy."""


GREEDY = Sampling()
OnToken = Callable[[int], None]


class TextGenerator:
    """It changes the model's attention and generation config."""

    def __init__(
        self, model: PreTrainedModel, stops: Sequence[int], sampling: Sampling = GREEDY
    ) -> None:
        self.model, self.stops, self.sampling = towers.text_generator(model), [*stops], sampling
        self.positions = kinds.positions(self.model.config.to_dict()) or 2**31
        self.device = self.model.get_input_embeddings().weight.device
        # The adapter is float32 whatever the base is.
        dtypes = (one.dtype for one in self.model.parameters() if one.is_floating_point())
        self.dtype = min(dtypes, key=lambda dtype: dtype.itemsize)
        self._pad = self.stops[0] if self.stops else 0
        # A fresh one, or the base's repetition penalty and sampling would apply.
        self.model.generation_config = GenerationConfig(pad_token_id=self._pad)

    def batches(
        self, prompts: Sequence[Prompt], tokens: int, rows: int = 2**31
    ) -> Iterator[list[int]]:
        """Their numbers, the longest first. A batch's cache has at most so many tokens."""
        # Company must not push a row past the last position, or to where RoPE's frequencies change.
        bound = min(self.positions, unscaled_positions(self.model) or self.positions)
        spare = _PADDING_ON_A_CPU if self.device.type == "cpu" else tokens
        batch, width, most, padding = list[int](), 0, 0, 0
        for number in sorted(range(len(prompts)), key=lambda n: -len(prompts[n].ids)):
            length = width + max(most, own := self._allowed(prompts[number]))
            padding += max(0, width - len(prompts[number].ids))
            is_full = (len(batch) + 1) * length > tokens or rows == len(batch) or padding > spare
            if batch and (length > bound or is_full):
                yield batch
                batch, most, padding = [], 0, 0
            width = width if batch else len(prompts[number].ids)
            batch.append(number)
            most = max(most, own)
        if batch:
            yield batch

    def generate(
        self, prompts: Sequence[Prompt], on_token: OnToken | None = None
    ) -> list[list[int]]:
        """The answers to one batch. One that has ended by itself has its stop token."""
        return [answer.ids for answer in self.sample(prompts, on_token, entropy=False)]

    def sample(
        self, prompts: Sequence[Prompt], on_token: OnToken | None = None, entropy: bool = True
    ) -> list[Sampled]:
        if len(prompts) > 1 and not self._pads:
            return [self.sample([prompt], on_token, entropy)[0] for prompt in prompts]
        shrinks = len(prompts) > 1 and self._shrinks
        self._decode(decoding := _Decoding(self, prompts, on_token, entropy), shrinks)
        each = zip(decoding.answers, decoding.entropies.tolist(), strict=True)
        return [Sampled(ids, self.has_ended(ids), summed) for ids, summed in each]

    def try_out(self) -> bool:
        """Whether it can batch. Without this call, the first batch finds out."""
        return self._pads

    def has_ended(self, answer: Sequence[int]) -> bool:
        return bool(answer) and answer[-1] in self.stops

    def without_stop(self, answer: Sequence[int]) -> Sequence[int]:
        return answer[: len(answer) - self.has_ended(answer)]

    def _allowed(self, prompt: Prompt) -> int:
        return max(1, min(prompt.most, self.positions - len(prompt.ids)))

    @torch.no_grad()
    def _decode(self, decoding: "_Decoding", shrinks: bool) -> None:
        model, prompts = self.model, [[*prompt.ids] for prompt in decoding.prompts]
        width = max(map(len, prompts))
        ids = [[self._pad] * (width - len(prompt)) + prompt for prompt in prompts]
        mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
        attention, chunk = _prefill(model, len(prompts), width)
        towers.language_model(model).set_attn_implementation(attention)
        with ExitStack() as stack, autocast(self.device, self.dtype):
            if model.device.type != self.device.type:
                stack.enter_context(warnings.catch_warnings(action="ignore", category=UserWarning))
                stack.enter_context(model.register_forward_pre_hook(self._fetch, with_kwargs=True))
            if shrinks:
                stack.enter_context(model.register_forward_pre_hook(decoding.cut, with_kwargs=True))
                stack.enter_context(model.register_forward_hook(decoding.fill))
            model.generate(
                input_ids=torch.tensor(ids, device=self.device),
                attention_mask=torch.tensor(mask, device=self.device),
                max_new_tokens=max(decoding.limits),
                do_sample=False,
                use_cache=True,
                synced_gpus=False,
                prefill_chunk_size=chunk,
                logits_processor=[decoding.choose],
                stopping_criteria=[decoding.ended],
            )

    def _fetch(self, _: nn.Module, args: Any, inputs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """`generate` sends the inputs to where the first weight lies, even if that is offloaded."""
        return args, {k: v.to(self.device) if torch.is_tensor(v) else v for k, v in inputs.items()}

    @cached_property
    def _pads(self) -> bool:
        if not (pads := self._shrinks or self._is_as_alone(shrinks=False)):
            events.warn("padding changes this model's answers, so it generates one at a time")
        return pads

    @cached_property
    def _shrinks(self) -> bool:
        with suppress(Exception):  # A cache or an input of its own may fail in any way.
            return self._is_as_alone(shrinks=True)
        return False

    def _is_as_alone(self, shrinks: bool) -> bool:
        """Whether a padded row gets the logits that it has alone, beside a twin and another row
        that both end early."""
        short, long = Prompt(range(5, 9), 3), Prompt(range(9, 18), 1)
        trials = (
            _TrialDecoding(self, [short]),
            _TrialDecoding(self, [long, Prompt(short.ids, 2), short]),
        )
        for trial in trials:
            self._decode(trial, shrinks)
        alone, together = (torch.stack(trial.last_logits) for trial in trials)
        return bool((together - alone).norm() <= rounding(self.dtype) * alone.norm())


class _Decoding:
    """One batch on its way. `generate` sees all of its rows, and the model those that go on."""

    def __init__(
        self,
        owner: TextGenerator,
        prompts: Sequence[Prompt],
        on_token: OnToken | None = None,
        entropy: bool = False,
    ) -> None:
        self.prompts, self.limits = prompts, [owner._allowed(prompt) for prompt in prompts]
        self.answers: list[list[int]] = [[] for _ in prompts]
        self._owner, self._on_token = owner, on_token
        self.entropies, self._entropy = torch.zeros(len(prompts), device=owner.device), entropy
        self._going = list(range(len(prompts)))
        first: dict[tuple[int, ...], int] = {}
        self._sources = [first.setdefault((*one.ids,), n) for n, one in enumerate(prompts)]
        """For each row, the one in the cache that stands for it."""
        self._cached = list(first.values())
        self._noise = [
            torch.Generator(owner.device).manual_seed(prompt.seed)
            for prompt in (prompts if owner.sampling.temperature else ())
        ]

    def choose(self, _: Tensor, logits: Tensor) -> Tensor:
        """Scores whose highest is each row's next token."""
        scores, tokens = self._scores(logits), []
        if self._going:  # On a GPU, `generate` may learn of the end a step late.
            tokens = scores.argmax(1).tolist()
        for row in self._going:
            self.answers[row].append(tokens[row])
            if self._on_token:
                self._on_token(tokens[row])
        self._going = [row for row in self._going if self._goes_on(row)]
        return scores

    def ended(self, ids: Tensor, *_: Any, **__: Any) -> Tensor:
        return torch.tensor([row not in self._going for row in range(len(ids))], device=ids.device)

    def cut(self, _: nn.Module, args: Any, inputs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        device, rows = self._owner.device, len(self.prompts)
        if self.answers[0] and self._going and self._going != self._cached:
            places = {row: place for place, row in enumerate(self._cached)}
            kept = torch.tensor([places[self._sources[row]] for row in self._going], device=device)
            [cache] = (one for one in inputs.values() if isinstance(one, Cache))
            cache.reorder_cache(kept)
            self._cached, self._sources = self._going, list(range(rows))
        for one in inputs.values() if len(self.answers[0]) == 1 else ():
            if isinstance(one, Cache):
                grow_in_place(one)
        if len(self._cached) == rows:
            return args, inputs
        return args, {
            name: one[self._cached] if torch.is_tensor(one) and one.ndim == 2 else one
            for name, one in inputs.items()
        }

    def fill(self, _: nn.Module, __: Any, output: Any) -> None:
        if len(self._cached) < len(self.prompts):
            places = {row: place for place, row in enumerate(self._cached)}
            output.logits = output.logits[[places.get(source, 0) for source in self._sources]]

    def _goes_on(self, row: int) -> bool:
        answer = self.answers[row]
        return len(answer) < self.limits[row] and not self._owner.has_ended(answer)

    def _scores(self, logits: Tensor) -> Tensor:
        """The highest after Gumbel noise is a sample. Each answer has a stream of its own."""
        sampling = self._owner.sampling
        if not sampling.temperature:
            return logits
        scores = logits[self._going] / sampling.temperature
        if self._entropy:
            log_probs = scores.log_softmax(1).clamp_(min=-1e4)
            self.entropies[self._going] -= (log_probs.exp() * log_probs).sum(1)
        if sampling.top_p < 1:
            ordered, places = scores.softmax(1).sort(1, descending=True)
            is_beyond = ordered.cumsum(1) - ordered >= sampling.top_p
            scores = scores.masked_fill(is_beyond.scatter(1, places, is_beyond), -torch.inf)
        for row, own in zip(self._going, scores, strict=True):
            logits[row] = own - torch.empty_like(own).exponential_(generator=self._noise[row]).log()
        return logits


class _TrialDecoding(_Decoding):
    """Every row goes on with one token to its limit. The last row's logits are kept."""

    def __init__(self, owner: TextGenerator, prompts: Sequence[Prompt]) -> None:
        super().__init__(owner, prompts)
        self.last_logits: list[Tensor] = []

    def _scores(self, logits: Tensor) -> Tensor:
        if self._going:
            self.last_logits.append(logits[-1].nan_to_num(neginf=0))
        return (torch.arange(logits.shape[1], device=logits.device) == 7).expand_as(logits).float()

    def _goes_on(self, row: int) -> bool:
        return len(self.answers[row]) < self.limits[row]


def _prefill(model: PreTrainedModel, rows: int, width: int) -> tuple[str, int | None]:
    """The attention to use, and how many tokens of long prompts to read at once.

    Training's packed attention knows neither padding nor a cache. Eager attention makes all its
    scores, and so does SDPA where no fused kernel fits.
    """
    language = towers.language_model(model)
    config = language.config
    softcaps = getattr(config, "attn_logit_softcapping", None)  # SDPA has no such thing.
    attention = "eager" if softcaps else language.get_correct_attn_implementation(None)
    chunk = max(1, _SCORES_AT_ONCE // (rows * getattr(config, "num_attention_heads", 1) * width))
    if chunk >= width:
        return attention, None
    # A recurrent state or a wrapper's positions may not carry over from one chunk to the next.
    layers = set(getattr(config, "layer_types", None) or ())
    convolves = any(isinstance(module, nn.Conv1d) for module in language.modules())
    attends = layers <= {"full_attention", "sliding_attention"} and not convolves
    can_chunk = attends and (language is model or softcaps) and not scales_positions(model)
    return attention, chunk if can_chunk else None
