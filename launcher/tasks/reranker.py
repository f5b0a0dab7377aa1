"""A reranker: a query and a passage go in together, and a score comes out."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from launcher.config.schema import Config
from launcher.data.cache import Examples, Part
from launcher.data.queries import Joined, Row
from launcher.models import dropout
from launcher.models.batcher import row_numbers
from launcher.models.lengths import OwnLengths
from launcher.models.precision import autocast
from launcher.runs.batching import Batching
from launcher.tasks import padding, ranking
from launcher.tasks.reranker_spec import RerankerSpec
from launcher.tasks.sft import Sft
from launcher.tasks.task import EvaluationWork, Forward, MicroStep, Samples, Task, TaskInputs, Work


def build(given: TaskInputs) -> Task:
    scorer = Classifier if given.config.task.model_kind(given.base) == "SEQ_CLS" else Sft
    return Reranker(scorer(given.model, given.dtype, given.world.device), given.config)


class Classifier(nn.Module):
    batching = Batching(mode="padded", reason="a classifier gives one score for each row")

    def __init__(self, model: Any, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        self.model: Any = model
        self.dtype, self.device = dtype, device
        self.own_lengths = OwnLengths(model.get_base_model())

    def forward(self, parts: Sequence[Part]) -> Tensor:
        base = self.model.get_base_model()
        parts = parts or [padding.filler(base)]
        inputs, lengths = padding.padded(parts, base, self.device), [len(one.ids) for one in parts]
        rows = row_numbers(inputs["input_ids"])
        with (
            autocast(self.device, self.dtype),
            self.own_lengths.of(lengths, rows),
            dropout.of_tokens(padding.padded_keys(parts, self.device)),
        ):
            logits: Tensor = base(**inputs).logits
        return logits[:, 0].float()

    def samples_of(self, samples: Sequence[Sequence[Part]]) -> Samples:
        def run(forward: Forward, micro_step: MicroStep, rank: int) -> Tensor:
            return forward([part for number in micro_step[rank] for part in samples[number]])

        return Samples([[len(part.ids) for part in sample] for sample in samples], run, "padded")


class Reranker(Task):
    def __init__(self, scorer: Classifier | Sft, config: Config) -> None:
        assert isinstance(config.task, RerankerSpec)
        self.scorer, self.settings, self.seed = scorer, config.task, config.train.seed
        self.module = scorer.module if isinstance(scorer, Sft) else scorer

    def verify(self, forward: Forward) -> list[str]:
        warnings = self.scorer.verify(forward) if isinstance(self.scorer, Sft) else []
        self.batching = self.scorer.batching
        return warnings

    def work(self, examples: Examples, indices: Sequence[int], step: int) -> Work:
        size = self.settings.group_size
        groups = [Row.of(examples, i).drawn(size, self.seed, step, i) for i in indices]

        def losses(scores: Tensor, places: list[int]) -> Tensor:
            own = [groups[place] for place in places]
            return self._losses(scores.split([len(group) for group in own]), own)

        return Work(self._samples(groups), losses)

    def evaluation(self, examples: Examples) -> EvaluationWork:
        """Each query ranks all of its own passages."""
        joined = Joined.of(examples)
        rows = joined.rows
        sides = [side for row in rows for side in (row.positives, row.negatives)]

        def score(scores: Tensor) -> dict[str, Tensor]:
            by_side = scores.cpu().split([len(side) for side in sides])
            pairs = list(zip(by_side[::2], by_side[1::2], strict=True))
            losses = self._losses(
                [torch.cat([positives[:1], negatives]) for positives, negatives in pairs],
                [row.positives[:1] + row.negatives for row in rows],
            )
            ranks = [ranking.ranks(*pair) for pair in pairs]
            return ranking.scored(joined, losses, ranks, self.settings.metrics)

        samples = self._samples([[part] for side in sides for part in side])
        return EvaluationWork(samples, score, joined.weights)

    def _samples(self, groups: Sequence[Sequence[Part]]) -> Samples:
        if isinstance(self.scorer, Sft):
            return self.scorer.samples_of(groups, logits=True)
        return self.scorer.samples_of(groups)

    def _losses(self, by_group: Sequence[Tensor], groups: Sequence[Sequence[Part]]) -> Tensor:
        scores = ranking.in_groups(by_group)
        losses = -scores.log_softmax(1)[:, 0]
        return losses + ranking.distillation(scores, groups) if self.settings.distill else losses
