"""Takes a task's samples through the model, in micro-batches spread over the ranks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from launcher.data.batches import assign, assign_padded
from launcher.distributed.control import Control
from launcher.distributed.world import World
from launcher.engines.engine import Engine
from launcher.models import dropout
from launcher.models.transfer import on_device
from launcher.tasks.task import Samples, Stopped, Work

ASSIGNED_PER_RANK = 256
"""Without gradients, this many samples are assigned at a time, because that is slow for many."""
SCORES_AT_ONCE = 2**22
"""A joint loss may relate each example to every sample, so it is taken for some at a time."""

_MicroStep = list[list[int]]


@dataclass(frozen=True)
class Passes:
    engine: Engine
    token_budget: int
    world: World
    control: Control

    @property
    def in_step(self) -> bool:
        return self.engine.shards_model

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.engine.forward(*args, **kwargs)

    def weights(self) -> dict[str, Tensor]:
        read = self.engine.read
        return {one: read(one, "weight").detach().to("cpu", copy=True) for one in self.engine.names}

    @contextmanager
    def using(self, weights: Mapping[str, Tensor]) -> Iterator[None]:
        own = self.weights()
        self.engine.set_weights(weights.__getitem__)
        yield
        self.engine.set_weights(own.__getitem__)

    def backward(self, work: Work, examples: int, count: float, scale: float, seed: int) -> Tensor:
        """Add the gradient of the summed loss over `count`. Gives this rank's part of each."""
        losses = torch.zeros(examples, device=self.world.device)
        numbers = range(len(work.samples.lengths))
        # An engine steps only on gradients, so a step without samples takes an idle pass for zeros.
        idle: _MicroStep = [[] for _ in range(self.world.size)]
        micro_steps = self._micro_steps(work.samples, numbers) if numbers else [idle]
        grads = None
        # A joint loss needs all outputs before any gradient (Gao et al. 2021, gradient caching).
        # Those of the first micro-step come from its real pass, which may be the only one.
        with torch.no_grad():
            ahead = [
                self._run(work.samples, micro_step, seed)
                for micro_step in micro_steps[1:]
                if work.joint
            ]
        for micro_step in micro_steps:
            own = micro_step[self.world.rank]
            places = on_device([(work.owners or numbers)[n] for n in own], self.world.device)
            with self.engine.accumulating(micro_step is micro_steps[-1]):
                outputs = self._run(work.samples, micro_step, seed)
                if work.joint:
                    if grads is None:
                        everything = self._gathered(micro_steps, [outputs.detach(), *ahead])
                        grads = self._grads(work, everything, losses)
                    summed = (outputs[: len(own)] * grads[places]).sum()
                elif own:
                    own_losses = work.losses(outputs, own)
                    losses.index_add_(0, places, own_losses.detach().to(losses.dtype))
                    summed = own_losses.sum()
                else:
                    summed = outputs.sum() * 0
                self.engine.backward(summed / count, scale)
        return losses

    @torch.no_grad()
    def outputs(self, samples: Samples, stopping: Callable[[], bool] = lambda: False) -> Tensor:
        """Of all samples, on every rank. `stopping` is asked between two micro-batches."""
        everything, size = range(len(samples.lengths)), ASSIGNED_PER_RANK * self.world.size
        shares = (everything[start : start + size] for start in everything[::size])
        micro_steps = [
            micro_step for share in shares for micro_step in self._micro_steps(samples, share)
        ]
        outputs = []
        for micro_step in micro_steps:
            outputs.append(samples.run(self.engine.forward, micro_step, self.world.rank))
            self.control.heartbeat()
            if stopping() and micro_step is not micro_steps[-1]:
                raise Stopped
        return self._gathered(micro_steps, outputs)

    def _micro_steps(self, samples: Samples, numbers: Sequence[int]) -> list[_MicroStep]:
        lengths = [samples.lengths[number] for number in numbers]
        if samples.together == "padded":
            micro_steps = assign_padded(lengths, self.world.size, self.token_budget, samples.chunk)
        else:
            budget = self.token_budget if samples.together == "packed" else 1
            micro_steps = assign([sum(sample) for sample in lengths], self.world.size, budget)
        return [
            [[numbers[place] for place in part] for part in micro_step]
            for micro_step in micro_steps
        ]

    def _run(self, samples: Samples, micro_step: _MicroStep, seed: int) -> Tensor:
        dropout.begin(seed)
        # Both passes of a micro-batch need the same router jitter.
        torch.manual_seed(hash((seed, *micro_step[self.world.rank][:1])))
        outputs = samples.run(self.engine.forward, micro_step, self.world.rank)
        self.control.heartbeat()
        return outputs

    def _gathered(self, micro_steps: list[_MicroStep], outputs: list[Tensor]) -> Tensor:
        count = sum(len(part) for micro_step in micro_steps for part in micro_step)
        everything = outputs[0].new_zeros(count, *outputs[0].shape[1:])
        for micro_step, output in zip(micro_steps, outputs, strict=True):
            own = micro_step[self.world.rank]
            everything[on_device(own, self.world.device)] = output[: len(own)]
        self.world.all_reduce(everything)
        return everything

    def _grads(self, work: Work, outputs: Tensor, losses: Tensor) -> Tensor:
        """The summed loss's gradient for each output. This rank's share of `losses` is filled."""
        grads = torch.zeros_like(outputs.requires_grad_())
        share = list(range(self.world.rank, len(losses), self.world.size))
        size = max(1, SCORES_AT_ONCE // len(outputs))
        for places in (share[start : start + size] for start in range(0, len(share), size)):
            part = work.losses(outputs, places)
            grads += torch.autograd.grad(part.sum(), outputs)[0]
            losses[on_device(places, self.world.device)] = part.detach()
        self.world.all_reduce(grads)
        return grads
