"""A reranker: a query and a passage go in together, and a score comes out."""

import math
from collections.abc import Sequence
from statistics import fmean

import torch
from torch import Tensor
from torch.nn import functional

from launcher.config.schema import Config
from launcher.data.cache import MISSED, Examples, Part, Role
from launcher.data.queries import Joined, Row
from launcher.models import purpose
from launcher.models.transfer import on_device
from launcher.runs.metrics import POOL_SIZE
from launcher.tasks import ranking
from launcher.tasks.classifier import Classifier
from launcher.tasks.reranker_spec import RerankerSpec
from launcher.tasks.sft import Sft
from launcher.tasks.task import EvaluationWork, Forward, Samples, Task, TaskInputs, Work


def build(given: TaskInputs) -> Task:
    if given.data.train.has_labels:
        purpose.train_offset(given.model)
    scorer = Classifier if given.config.task.model_kind(given.base) == "SEQ_CLS" else Sft
    return Reranker(scorer(given.model, given.dtype, given.world.device), given.config)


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
        """Each query ranks its own passages, but for the positives that its retriever missed."""
        joined = Joined.of(examples)
        rows, names, figures = joined.rows, self.settings.metrics, dict[str, Tensor]()

        def score(scores: Tensor) -> dict[str, Tensor]:
            by_row = scores.cpu().split([len(row.passages) for row in rows])
            pairs = list(zip(rows, by_row, strict=True))
            figures.update(loss=self._held_out_losses(pairs))
            figures.update(ranking.of_queries([_ranks(*pair) for pair in pairs], names))
            before = ranking.of_queries(list(map(_retrievers_ranks, rows)), names)
            figures.update({f"retriever_{name}": values for name, values in before.items()})
            sizes = [len({p.text for p in row.passages if p.rank != MISSED}) for row in rows]
            return ranking.parts(joined, figures | {POOL_SIZE: torch.tensor(sizes)})

        def by_query() -> list[float | None]:
            return ranking.by_query(joined, figures[self.settings.query_metric])

        samples = self._samples([[part] for row in rows for part in row.passages])
        return EvaluationWork(samples, score, joined.weights, by_query=by_query)

    def _held_out_losses(self, pairs: list[tuple[Row, Tensor]]) -> Tensor:
        """Of each query's first positive. With labels, each pair counts alike."""
        counts = [len(row.passages) for row, _ in pairs if row.is_labelled]
        losses = []
        for row, scores in pairs:
            if row.is_labelled:
                losses.append(self._losses([scores], [row.passages]) * len(scores) / fmean(counts))
            else:
                group = torch.cat([scores[:1], scores[len(row.positives) :]])
                parts = [
                    one._replace(is_labelled=False) for one in row.positives[:1] + row.negatives
                ]
                losses.append(self._losses([group], [parts]))
        return torch.cat(losses)

    def _samples(self, groups: Sequence[Sequence[Part]]) -> Samples:
        if isinstance(self.scorer, Sft):
            return self.scorer.samples_of(groups, logits=True)
        return self.scorer.samples_of(groups)

    def _losses(self, by_group: Sequence[Tensor], groups: Sequence[Sequence[Part]]) -> Tensor:
        scores = ranking.in_groups(by_group)
        losses = -scores.log_softmax(1)[:, 0]
        if self.settings.distill:
            losses = losses + ranking.distillation(scores, groups)
        if not any(group[0].is_labelled for group in groups):
            return losses
        each = zip(losses, by_group, groups, strict=True)
        return torch.stack([_binary(s, g) if g[0].is_labelled else loss for loss, s, g in each])


def _binary(scores: Tensor, group: Sequence[Part]) -> Tensor:
    labels = on_device([int(part.role == Role.POSITIVE) for part in group], scores.device)
    return functional.binary_cross_entropy_with_logits(scores, labels.to(scores.dtype))


def _ranks(row: Row, scores: Tensor) -> list[float]:
    """Of its positives. Nothing if the labels give it nothing to order."""
    count = len(row.positives)
    found = [n for n, part in enumerate(row.positives) if part.rank != MISSED]
    rivals = [n for n, part in enumerate(row.negatives, count) if part.text not in row.relevant]
    if row.is_labelled and not rivals:
        return []
    missed = [math.inf] * (count - len(found))
    return [*ranking.ranks(scores[found], scores[rivals]), *missed]


def _retrievers_ranks(row: Row) -> list[float]:
    return sorted(math.inf if one.rank == MISSED else one.rank for one in row.positives if one.rank)
