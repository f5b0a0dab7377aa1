"""Takes a task's pieces through the model, in micro-batches spread over the ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from launcher.data.batches import deal, deal_padded
from launcher.engines.engine import Engine
from launcher.models.transfer import on_device
from launcher.tasks.task import Pieces, Work
from launcher.training.control import Control
from launcher.training.world import World

DEALT_PER_RANK = 256
"""Without gradients, this many pieces are dealt at a time, because dealing is slow for many."""
SCORES_AT_ONCE = 2**22
"""A joint loss may relate each example to every piece, so it is taken for some at a time."""

_Turn = list[list[int]]


class Stopped(Exception):
    """The ranks agreed to stop in the middle of a pass."""


@dataclass(frozen=True)
class Passes:
    engine: Engine
    token_budget: int
    world: World
    control: Control

    def backward(self, work: Work, examples: int, count: int, scale: float, seed: int) -> Tensor:
        """Add the gradient of the summed loss over `count`. Each example's loss is on one rank."""
        losses = torch.zeros(examples, device=self.world.device)
        turns = self._turns(work.pieces, range(len(work.pieces.lengths)))
        slopes = None
        # A joint loss needs all outputs before any gradient (Gao et al. 2021, gradient caching).
        # Those of the first turn come from its real pass, so a step of one turn has only that.
        with torch.no_grad():
            ahead = [self._run(work.pieces, turn, seed) for turn in turns[1:] if work.joint]
        for turn in turns:
            own = turn[self.world.rank]
            places = on_device(own, self.world.device)
            with self.engine.accumulating(turn is turns[-1]):
                outputs = self._run(work.pieces, turn, seed)
                if work.joint:
                    if slopes is None:
                        everything = self._gathered(turns, [outputs.detach(), *ahead])
                        slopes = self._slopes(work, everything, losses)
                    summed = (outputs[: len(own)] * slopes[places]).sum()
                elif own:
                    own_losses = work.losses(outputs, own)
                    losses[places], summed = own_losses.detach(), own_losses.sum()
                else:
                    summed = outputs.sum() * 0
                self.engine.backward(summed / count, scale)
        return losses

    @torch.no_grad()
    def outputs(self, pieces: Pieces, stopping: Callable[[], bool] = lambda: False) -> Tensor:
        """Of all pieces, on every rank. `stopping` is asked between two micro-batches."""
        everything, size = range(len(pieces.lengths)), DEALT_PER_RANK * self.world.size
        shares = (everything[start : start + size] for start in everything[::size])
        turns = [turn for share in shares for turn in self._turns(pieces, share)]
        outputs = []
        for turn in turns:
            outputs.append(pieces.run(self.engine.forward, turn, self.world.rank))
            self.control.beat()
            if stopping() and turn is not turns[-1]:
                raise Stopped
        return self._gathered(turns, outputs)

    def _turns(self, pieces: Pieces, numbers: Sequence[int]) -> list[_Turn]:
        lengths = [pieces.lengths[number] for number in numbers]
        if pieces.together == "padded":
            turns = deal_padded(lengths, self.world.size, self.token_budget)
        else:
            budget = self.token_budget if pieces.together == "packed" else 1
            turns = deal([sum(piece) for piece in lengths], self.world.size, budget)
        return [[[numbers[place] for place in part] for part in turn] for turn in turns]

    def _run(self, pieces: Pieces, turn: _Turn, seed: int) -> Tensor:
        # Both passes of a micro-batch need the same dropout.
        torch.manual_seed(hash((seed, *turn[self.world.rank][:1])))
        outputs = pieces.run(self.engine.forward, turn, self.world.rank)
        self.control.beat()
        return outputs

    def _gathered(self, turns: list[_Turn], outputs: list[Tensor]) -> Tensor:
        count = sum(len(part) for turn in turns for part in turn)
        everything = outputs[0].new_zeros(count, *outputs[0].shape[1:])
        for turn, output in zip(turns, outputs, strict=True):
            own = turn[self.world.rank]
            everything[on_device(own, self.world.device)] = output[: len(own)]
        self.world.all_reduce(everything)
        return everything

    def _slopes(self, work: Work, outputs: Tensor, losses: Tensor) -> Tensor:
        """The summed loss's gradient for each output. This rank's share of `losses` is filled."""
        slopes = torch.zeros_like(outputs.requires_grad_())
        share = list(range(self.world.rank, len(losses), self.world.size))
        size = max(1, SCORES_AT_ONCE // len(outputs))
        for places in (share[start : start + size] for start in range(0, len(share), size)):
            part = work.losses(outputs, places)
            slopes += torch.autograd.grad(part.sum(), outputs)[0]
            losses[on_device(places, self.world.device)] = part.detach()
        self.world.all_reduce(slopes)
        return slopes
