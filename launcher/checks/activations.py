"""Counting a model's activations: a dry run of the code that trains it, at its full width.

Only the first layer of each kind runs. Four micro-batches, of one and of several examples at two
lengths, tell apart what is fixed, what grows with the tokens and what grows with their square.
For rows that are longer than a tile, four more do so with the MLPs tiled.
"""

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.utils import logging

from launcher.compat.patching import replaced
from launcher.models import dropout
from launcher.models.attention.flash import FLASH
from launcher.models.batcher import JoinedSequences
from launcher.models.hollow import HollowRun
from launcher.models.kernels.table import fuse
from launcher.models.precision import autocast
from launcher.models.tiled import tile_mlps
from launcher.models.towers import towers
from launcher.runs.batching import Mode
from launcher.runs.size import Activations, Cost, LayerCost
from launcher.sizing import chunks
from launcher.tasks.causal import CausalLoss, MicroBatch
from launcher.tasks.pooling import Pooled
from launcher.training.activations import decoder_layers

_CPU = torch.device("cpu")
_SHORTEST, _FIRST_TRIED = 16, 256
_MOST_EXAMPLES = 4
_MOST_OPERATIONS = 8000
"""In one pass. A scan in Python takes some for each token or chunk, so it is counted on shorter
examples than the longest, and its cost is extended from there."""


@dataclass(frozen=True)
class Job:
    """What is known of the job that the count is for."""

    dtype: torch.dtype
    gpu: bool
    flash_attention: bool
    longest: int
    causal_lm: bool
    batching: Mode
    kernels: tuple[str, ...]
    in_float32: set[Tensor] = field(default_factory=set)
    in_8_bits: set[nn.Linear] = field(default_factory=set)


def count(skeleton: Any, job: Job) -> Activations:
    run = HollowRun()
    with _quietly(), torch.random.fork_rng(devices=[]):
        model = _Counted(skeleton, job, run)
        attention = _attention_of_a_gpu() if job.gpu else nullcontext()
        with torch.enable_grad(), attention, run.running():
            length = max(job.longest, _SHORTEST)
            if length > _FIRST_TRIED:
                length = model.affordable(length)
            length += length % 2
            *kinds, outside = model.costs(length, _MOST_EXAMPLES)
            (loss, lingering), tiled = model.loss(), None
            if job.longest > chunks.TILE and tile_mlps(model.firsts, lambda _: None):
                # Rows that stand for longer ones have as many tiles as those.
                with replaced(chunks, "TILE", max(chunks.TILE * length // job.longest, 1)):
                    *tiled, _ = model.costs(length, 2)
    return Activations(
        kinds=kinds,
        tiled=tiled,
        layers=model.order,
        outside=outside,
        loss=loss,
        lingering=lingering,
        value_bytes=job.dtype.itemsize,
        one_at_a_time=job.batching == "single",
        padded_to=model.task.batcher.chunk if job.batching == "padded" else 1,
    )


def _fitted(counts: list[int], length: int, examples: int) -> Cost:
    """It gives the counts at `length` exactly. Half that length says which part is quadratic."""
    one, several, short_one, short_several = counts
    further = max(several - one, 0) / (examples - 1)
    short_further = max(short_several - short_one, 0) / (examples - 1)
    once, short_once = max(one - further, 0), max(short_one - short_further, 0)
    pairs = min(max(2 * (further - 2 * short_further), 0), further)
    pairs_once = min(max(4 / 3 * (once - short_once), 0), once)
    return Cost(
        fixed=once - pairs_once,
        per_token=(further - pairs) / length,
        per_pair=pairs / length**2,
        per_pair_once=pairs_once / length**2,
    )


class _Counted:
    """A hollow copy of a skeleton, which notes the live bytes at the edges of its layers."""

    def __init__(self, skeleton: Any, job: Job, run: HollowRun) -> None:
        self.job, self.run = job, run
        config = skeleton.get_base_model().config.get_text_config()
        layers = decoder_layers(skeleton.get_base_model())
        kinds = [_kind(layer, number, config) for number, layer in enumerate(layers)]
        firsts = list(dict.fromkeys(kinds.index(kind) for kind in kinds))
        self.order = [firsts.index(kinds.index(kind)) for kind in kinds]
        self.returned: dict[int, Callable[[Tensor], Any]] = {}

        copies: dict[int, Any] = {
            id(layer): _Skipped(layer, partial(self._like_the_first, self.order[number]))
            for number, layer in enumerate(layers)
            if number not in firsts
        }
        copies |= {id(tower): tower for tower in towers(skeleton.get_base_model()).values()}
        for tensor in _own_tensors(skeleton, copies):
            copies[id(tensor)] = self._hollow(tensor)
        self.model = copy.deepcopy(skeleton, copies).train()
        self.base = self.model.get_base_model()
        for module in job.in_8_bits:
            if id(module) in copies and isinstance(module, nn.Linear):
                copies[id(module)].__class__ = _Quantized
        dropout.install(self.model)
        self.firsts = [copies[id(layers[number])] for number in firsts]
        for kind, layer in enumerate(self.firsts):
            fuse(layer, job.kernels)
            layer.register_forward_pre_hook(partial(self._entered, kind))
            layer.register_forward_hook(partial(self._left, kind))
        self.base.get_input_embeddings().register_forward_hook(self._embedded)
        self.kinds = len(firsts)
        self.task: CausalLoss | Pooled = (
            CausalLoss(self.model, job.dtype)
            if job.causal_lm
            else Pooled(_Body(self.base), "last", job.dtype, _CPU)
        )
        self.task.batcher.use(job.batching)
        if job.gpu:  # FlexAttention keeps what blockwise attention does, which stands for it.
            self.task.batcher.attention.assume(*[FLASH] * job.flash_attention)

    def costs(self, length: int, examples: int) -> list[LayerCost]:
        """For each kind of layer, and last for all outside them."""
        passes = [self.passed(n, tokens) for tokens in (length, length // 2) for n in (1, examples)]
        return [
            LayerCost(
                **{name: _fitted([one[name] for one in part], length, examples) for name in part[0]}
            )
            for part in zip(*passes, strict=True)
        ]

    def affordable(self, longest: int) -> int:
        """The longest examples on which a pass takes no more than `_MOST_OPERATIONS`."""
        short, long = (self._operations(n) for n in (_FIRST_TRIED // 2, _FIRST_TRIED))
        if long == short:
            return longest
        most = _FIRST_TRIED + (_MOST_OPERATIONS - long) * _FIRST_TRIED // (2 * abs(long - short))
        return longest if longest <= most else max(most // _FIRST_TRIED, 1) * _FIRST_TRIED

    def _operations(self, length: int) -> int:
        before = self.run.operations
        self.passed(1, length)
        return self.run.operations - before

    def passed(self, examples: int, length: int) -> list[dict[str, int]]:
        """One micro-batch's `LayerCost` for each kind of layer, and last for all outside them."""
        self.kept, self.output = [0] * (self.kinds + 1), [0] * (self.kinds + 1)
        self.peaks, self.levels = [0] * (self.kinds + 1), [0] * (self.kinds + 1)
        start, self.current = self.run.live, -1
        self.run.take_peak()
        outputs = self.task(self._batch(examples, length))
        self.levels[-1] = self.run.live
        self.kept[-1] = self.run.live - start - sum(self.kept)
        outputs.sum().backward()
        self._turn_to(-1)
        return [
            {"kept": kept, "transient": peak - level, "output": output}
            for kept, peak, level, output in zip(
                self.kept, self.peaks, self.levels, self.output, strict=True
            )
        ]

    def _batch(self, examples: int, length: int) -> MicroBatch | JoinedSequences:
        ids = np.arange(length) % _SHORTEST
        if isinstance(self.task, Pooled):
            return JoinedSequences.of([ids] * examples, _CPU)[0]
        # One label for each example, because the logits are counted apart.
        return MicroBatch.of([(ids, np.arange(length) == length - 1)] * examples, examples, _CPU)

    def loss(self) -> tuple[Cost, int]:
        """Of one chunk, and how much of that lingers while the next is computed."""
        if not (isinstance(self.task, CausalLoss) and (head := self.task.head)):
            return Cost(), 0
        rows, peaks = chunks.rows_in_a_chunk(head.vocabulary), []
        for labels in (1, rows, 2 * rows):
            shape = labels, self.base.get_output_embeddings().weight.shape[1]
            hidden = self.run.hollow(shape, self.job.dtype).requires_grad_()
            start, _ = self.run.live, self.run.take_peak()
            with autocast(_CPU, self.job.dtype):
                losses = head.losses(hidden, torch.zeros(labels, dtype=torch.int64), labels)
            losses.sum().backward()
            peaks.append(self.run.take_peak() - start)
            del hidden, losses
        chunk = Cost(fixed=peaks[0], per_token=max(peaks[1] - peaks[0], 0) / rows)
        return chunk, max(peaks[2] - peaks[1], 0)

    def _hollow(self, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, nn.Parameter):
            return self.run.hollow(tensor.shape, tensor.dtype)
        wide = tensor.requires_grad or tensor in self.job.in_float32
        dtype = torch.float32 if wide else self.job.dtype
        values = self.run.hollow(
            tensor.shape, dtype if tensor.is_floating_point() else tensor.dtype
        )
        parameter = nn.Parameter(values, tensor.requires_grad)
        if parameter.requires_grad:  # The estimate has the gradients with the optimizer's state.
            parameter.register_post_accumulate_grad_hook(lambda one: setattr(one, "grad", None))
        return parameter

    def _turn_to(self, kind: int, *_: object) -> None:
        self.peaks[self.current] = max(self.peaks[self.current], self.run.take_peak())
        self.current = kind

    def _embedded(self, module: nn.Module, inputs: object, embedded: Tensor) -> Tensor:
        """The first layer stands for later ones, which must pass a gradient on."""
        if not embedded.requires_grad:
            embedded = embedded.detach().requires_grad_().clone()
        embedded.register_hook(partial(self._turn_to, -1))
        return embedded

    def _entered(self, kind: int, *_: object) -> None:
        self._turn_to(kind)
        self.kept[kind] = -self.run.live

    def _left(self, kind: int, module: nn.Module, inputs: object, outputs: Any) -> None:
        self._turn_to(-1)
        self.kept[kind] += self.run.live
        self.levels[kind] = self.run.live
        if isinstance(outputs, Tensor):
            hidden, self.returned[kind] = outputs, lambda same: same
        else:
            hidden, *others = outputs
            others = [one.detach() if isinstance(one, Tensor) else one for one in others]
            self.returned[kind] = lambda same: (same, *others)
        self.output[kind] = hidden.nbytes
        if hidden.requires_grad:
            hidden.register_hook(partial(self._turn_to, kind))

    def _like_the_first(self, kind: int, *args: Any, **kwargs: Any) -> Any:
        return self.returned[kind](args[0] if args else kwargs["hidden_states"])


class _Skipped(nn.Module):
    """Stands for a layer whose kind is counted already, and hands its input on."""

    def __init__(self, layer: nn.Module, forward: Callable[..., Any]) -> None:
        super().__init__()
        vars(self).update(skipped=layer, forward=forward)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["skipped"], name)


class _Body(nn.Module):
    """Stands where PEFT's wrapper does, for a base less its classifier, which keeps little."""

    def __init__(self, base: Any) -> None:
        super().__init__()
        self.body = base.base_model

    def get_base_model(self) -> Any:
        return self.body


class _Quantized(nn.Linear):
    """Like bitsandbytes' layers of 8 bits, it is not fused. Those of 4 are, like plain ones."""


def _kind(layer: nn.Module, number: int, config: Any) -> object:
    """Equal for layers that run the same code on the same shapes."""
    modules = [
        (type(module), [v for v in vars(module).values() if isinstance(v, bool | str | None)])
        for module in layer.modules()
    ]
    shapes = [(one.shape, one.requires_grad) for one in layer.parameters()]
    return modules, shapes, (getattr(config, "layer_types", None) or [])[number : number + 1]


def _own_tensors(module: nn.Module, skipped: dict[int, Any]) -> Iterator[Tensor]:
    if id(module) not in skipped:
        yield from module.parameters(recurse=False)
        yield from module.buffers(recurse=False)
        yield from (one for one in vars(module).values() if isinstance(one, Tensor) and one.is_meta)
        for child in module.children():
            yield from _own_tensors(child, skipped)


@contextmanager
def _attention_of_a_gpu() -> Iterator[None]:
    """A GPU's attention takes other branches than that of the CPU on which the count runs."""
    plain = functional.scaled_dot_product_attention

    def fused(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Only on a CPU are scores kept because values are narrower than keys."""
        if (lacking := key.shape[-1] - value.shape[-1]) <= 0:
            return plain(query, key, value, *args, **kwargs)
        wide = functional.pad(value, (0, lacking))
        return plain(query, key, wide, *args, **kwargs)[..., :-lacking]

    with replaced(functional, "scaled_dot_product_attention", fused):
        yield


@contextmanager
def _quietly() -> Iterator[None]:
    """What the libraries say of this machine's kernels does not hold for the job."""
    before = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(before)
