"""Supervised fine-tuning of a causal language model."""

from collections.abc import Callable, Sequence

import numpy as np
import peft
import torch
import torch.distributed as dist
from torch import Tensor, nn

from launcher.data.cache import Examples, Part
from launcher.models.full import Full
from launcher.models.packable import start_packing
from launcher.models.packing import Packing
from launcher.models.precision import rounding
from launcher.tasks.causal import CausalLoss, MicroBatch, Row, all_labelled
from launcher.tasks.task import EvaluationWork, Forward, MicroStep, Samples, Task, TaskInputs, Work
from launcher.tasks.token_loss import TokenLoss


def build(given: TaskInputs) -> Task:
    vocabulary = given.model.get_base_model().config.get_text_config().vocab_size
    return Sft(given.model, given.dtype, given.world.device, TokenLoss.of(given.config, vocabulary))


class Sft(Task):
    def __init__(
        self,
        model: peft.PeftModel | Full,
        dtype: torch.dtype,
        device: torch.device,
        token_loss: TokenLoss | None = None,
    ) -> None:
        """A `token_loss` is for training alone, so that evaluations of all runs compare."""
        self.token_loss = token_loss
        self.loss = CausalLoss(model, dtype)
        self.module: nn.Module = self.loss
        self.packs = self.shares = False
        self.base = model.get_base_model()
        self.device = device

    def count(self, examples: Examples, indices: Sequence[int]) -> int:
        return int(examples.label_counts[list(indices)].sum())

    def micro_batch(
        self, examples: Examples, micro_step: Sequence[Sequence[int]], rank: int
    ) -> MicroBatch:
        rows = [examples[index] for index in micro_step[rank]]
        return self._batch(rows, max(self.count(examples, part) for part in micro_step))

    def _batch(self, rows: Sequence[Row], most_labels: int) -> MicroBatch:
        return MicroBatch.of(rows or [all_labelled([0, 0])], most_labels, self.device, self.shares)

    def work(self, examples: Examples, indices: Sequence[int], step: int) -> Work:
        return Work(
            self._samples(examples, indices, self.token_loss), lambda summed, places: summed
        )

    def evaluation(self, examples: Examples) -> EvaluationWork:
        samples = self._samples(examples, range(len(examples)))
        return EvaluationWork(
            samples, lambda summed: {"loss": summed}, examples.label_counts.tolist()
        )

    def _samples(
        self, examples: Examples, indices: Sequence[int], token_loss: TokenLoss | None = None
    ) -> Samples:
        def run(forward: Forward, micro_step: MicroStep, rank: int) -> Tensor:
            members = [[indices[place] for place in part] for part in micro_step]
            own = token_loss.idle() if token_loss and not members[rank] else token_loss
            return forward(self.micro_batch(examples, members, rank), token_loss=own)

        lengths = examples.lengths[list(indices), None].tolist()
        return Samples(lengths, run, "packed" if self.packs else "never")

    def samples_of(self, samples: Sequence[Sequence[Part]], logits: bool = False) -> Samples:
        """For other tasks. Each sequence gives its summed loss, or the logit of its one label."""

        def run(forward: Forward, micro_step: MicroStep, rank: int) -> Tensor:
            batch = self.batch_of(samples, micro_step, rank)
            if logits:
                return forward(batch, logits=True).gather(1, batch.labels[:, None])[:, 0]
            return forward(batch)

        return self.samples_with(samples, run)

    def batch_of(
        self, samples: Sequence[Sequence[Part]], micro_step: MicroStep, rank: int
    ) -> MicroBatch:
        rows = [[(one.ids, one.mask) for n in part for one in samples[n]] for part in micro_step]
        most = max(sum(int(mask.sum()) for _, mask in part) for part in rows)
        return self._batch(rows[rank], most)

    def samples_with(
        self, samples: Sequence[Sequence[Part]], run: Callable[[Forward, MicroStep, int], Tensor]
    ) -> Samples:
        lengths = [[len(one.ids) for one in sample] for sample in samples]
        return Samples(lengths, run, "packed" if self.packs else "never")

    @torch.no_grad()
    def verify(self, forward: Forward) -> list[str]:
        """No list of architectures stays complete, so the model itself is tested."""
        head, self.loss.head = self.loss.head, None
        assert head is not None
        tokens = np.random.RandomState(0).randint(head.vocabulary // 2, size=24)
        first, second = all_labelled(tokens[:7]), all_labelled(tokens[7:])
        alone = MicroBatch.of([second], 0, self.device)
        expected = forward(alone, logits=True)
        warnings = []

        if self.base.base_model is not self.base:
            self.loss.head = head
            if not self._everywhere(self._alike(forward(alone, logits=True), expected)):
                self.loss.head = None
        if self.loss.head is None:
            warnings.append(
                "this model makes its logits in a way of its own, so they are computed whole, "
                "which takes more memory"
            )

        def both() -> Packing | None:
            batch = MicroBatch.of([first, second], 0, self.device)
            logits = forward(batch, logits=True)[-len(expected) :]
            return batch.packing if self._everywhere(self._alike(logits, expected)) else None

        reason = start_packing(self.base, len(first[0]), both)
        self.packs = reason is None
        if reason:
            warnings.append(f"this model is trained one example at a time, because {reason}")
        else:
            self.shares = self._try_sharing(forward, second, expected)
        return warnings

    def _try_sharing(self, forward: Forward, row: Row, expected: Tensor) -> bool:
        """A model that keeps examples apart by their positions may yet mix neighbouring tokens."""
        common = 3
        stem = all_labelled([*row[0][:common], 0, 0, 0, 0])  # It sorts first, so it stays whole.
        batch = MicroBatch.of([stem, row], 0, self.device, share_prefixes=True)
        logits, after_gap = forward(batch, logits=True)[-len(expected) :], slice(common, common + 1)
        return self._everywhere(
            self._alike(logits, expected) and self._alike(logits[after_gap], expected[after_gap])
        )

    def _alike(self, logits: Tensor, expected: Tensor) -> bool:
        if logits.shape != expected.shape or not logits.isfinite().all():
            return False
        # The median, because rounding may send the odd token to another expert.
        error = ((logits - expected).norm(dim=1) / expected.norm(dim=1)).median()
        return bool(error <= rounding(self.loss.dtype))

    def _everywhere(self, holds: bool) -> bool:
        votes = torch.tensor(int(holds), device=self.device)
        dist.all_reduce(votes, dist.ReduceOp.MIN)
        return bool(votes)
