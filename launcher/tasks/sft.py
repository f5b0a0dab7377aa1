"""Supervised fine-tuning of a causal language model."""

from collections.abc import Callable, Sequence

import numpy as np
import peft
import torch
from torch import Tensor, nn

from launcher.data.cache import Examples, Part
from launcher.models.batchable import Probe
from launcher.models.full import Full
from launcher.models.packing import Packing
from launcher.tasks.causal import CausalLoss, MicroBatch, Row, all_labelled
from launcher.tasks.task import (
    EvaluationWork,
    Forward,
    MicroStep,
    Samples,
    Task,
    TaskInputs,
    Work,
    batching_warnings,
)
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
        loss: CausalLoss | None = None,
    ) -> None:
        """A `token_loss` is for training alone, so that evaluations of all runs compare."""
        self.token_loss = token_loss
        self.loss = loss or CausalLoss(model, dtype)
        self.module: nn.Module = self.loss
        self.batcher = self.loss.batcher
        self.shares = False
        self.device = device

    def count(self, examples: Examples, indices: Sequence[int]) -> int:
        return int(examples.label_counts[list(indices)].sum())

    def micro_batch(
        self, examples: Examples, micro_step: Sequence[Sequence[int]], rank: int
    ) -> MicroBatch:
        rows = [examples[index] for index in micro_step[rank]]
        most = max(self.count(examples, part) for part in micro_step)
        return self._batch(rows, most, max(map(len, micro_step)))

    def _batch(self, rows: Sequence[Row], most_labels: int, most_rows: int = 0) -> MicroBatch:
        sharing = self.batcher.own_lengths.scaling if self.shares else None
        batch = MicroBatch.of(rows or [all_labelled([0, 0])], most_labels, self.device, sharing)
        batch.sequences.most = most_rows
        return batch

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
        return Samples(lengths, run, self.batcher.mode, self.batcher.chunk)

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
        return self._batch(rows[rank], most, max(map(len, rows)))

    def samples_with(
        self, samples: Sequence[Sequence[Part]], run: Callable[[Forward, MicroStep, int], Tensor]
    ) -> Samples:
        lengths = [[len(one.ids) for one in sample] for sample in samples]
        return Samples(lengths, run, self.batcher.mode, self.batcher.chunk)

    @torch.no_grad()
    def verify(self, forward: Forward) -> list[str]:
        """No list of architectures stays complete, so the model itself is tested."""

        def logits(inputs: Sequence[np.ndarray]) -> tuple[Sequence[Tensor], Packing]:
            batch = self._batch([all_labelled(ids) for ids in inputs], 0)
            return forward(batch, logits=True).split(batch.label_counts), batch.sequences.packing

        probe = Probe(self.batcher, logits, self.loss.dtype)
        warnings = []
        if not self._try_head(probe):
            warnings.append(
                "this model makes its logits in a way of its own, so they are computed whole, "
                "which takes more memory"
            )
        self.batching = probe.choose()
        # A recurrent layer's state would have to be carried from the prefix to each example.
        if self.batching.mode == "packed" and not self.batcher.recurrent:
            self.shares = self._try_sharing(probe)
            if not self.shares:
                warnings.append(
                    "this model gave another result with a shared prefix computed once, "
                    "so each example computes its own, which is slower"
                )
        return warnings + batching_warnings(self.batching)

    def _try_head(self, probe: Probe) -> bool:
        head, self.loss.head = self.loss.head, None
        expected = probe.expected
        if self.loss.bodies:
            self.loss.head = head
            (found,), _ = probe.outputs([probe.example])
            if not probe.everywhere(probe.alike(found, expected)):
                self.loss.head = None
        return self.loss.head is not None

    def _try_sharing(self, probe: Probe) -> bool:
        """A model that keeps examples apart by their positions may yet mix neighbouring tokens."""
        common, expected, self.shares = 3, probe.expected, True
        stem = np.array([*probe.example[:common], 0, 0, 0, 0])  # It sorts first, so it stays whole.
        (_, found), _ = probe.outputs([stem, probe.example])
        after_gap = slice(common, common + 1)
        return probe.everywhere(
            probe.alike(found, expected) and probe.alike(found[after_gap], expected[after_gap])
        )


class LanguageTask(Task):
    """A task that makes a loss of its own from the language model's passes."""

    def __init__(self, language: Sft) -> None:
        self.language, self.module = language, language.module

    def verify(self, forward: Forward) -> list[str]:
        warnings = self.language.verify(forward)
        self.batching = self.language.batching
        return warnings
