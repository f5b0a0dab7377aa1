"""A bi-encoder: each query picks its positive from all passages of the step."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from launcher.artifacts.usage import BiEncoderUsage
from launcher.config.schema import Config
from launcher.data.cache import Corpus, Examples, Part
from launcher.data.queries import Joined, Row
from launcher.models.transfer import on_device
from launcher.runs.metrics import POOL_SIZE
from launcher.tasks import ranking
from launcher.tasks.corpus_rivals import CorpusRivals
from launcher.tasks.embedding_spec import EmbeddingSpec
from launcher.tasks.pooling import Pooled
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

_SCORES_AT_ONCE = 2**22
CORPUS_AT_ONCE = 8192


class _Table:
    """Queries against passages. Tokens that occur several times are embedded once."""

    def __init__(self, rows: list[Row], groups: list[list[Part]], pool: bool) -> None:
        """In a `pool`, each distinct passage of the rows is a candidate once."""
        self.rows, self.groups = rows, groups
        self.texts: list[Part] = []
        self._numbers: dict[bytes, int] = {}
        self.queries = [self._number(row.query) for row in rows if row.query]
        self.columns: list[int] = []
        """The text of each candidate."""
        copies: dict[int, list[int]] = defaultdict(list)

        def column(passage: Part) -> int:
            own = copies[passage.text]
            if not (pool and own):
                own.append(len(self.columns))
                self.columns.append(self._number(passage))
            return own[-1]

        self.members = [[column(passage) for passage in group] for group in groups]
        for passage in (passage for row in rows for passage in row.positives if pool):
            column(passage)
        self.relevant = [
            sorted(n for text in row.relevant for n in copies.get(text, ())) for row in rows
        ]
        # Candidates with the same tokens must tie exactly, so they share one product.
        self.distinct, self.spread = torch.tensor(self.columns).unique(return_inverse=True)

    def _number(self, text: Part) -> int:
        number = self._numbers.setdefault(text.ids.tobytes(), len(self.texts))
        if number == len(self.texts):
            self.texts.append(text)
        return number

    def negatives(self, places: Sequence[int]) -> Tensor:
        """For each of these queries, which candidates count against it."""
        counts = torch.ones(len(places), len(self.columns), dtype=torch.bool)
        for own, place in zip(counts, places, strict=True):
            if self.rows[place].stands_alone:
                own.fill_(False)[self.members[place]] = True
            own[self.relevant[place]] = False
        return counts


def build(given: TaskInputs) -> Task:
    # As the result will be used, whose files lie ready with the tokens.
    used = BiEncoderUsage.of(given.config, given.base, given.data.tokenizer_folder)
    pooled = Pooled(given.model, used.pooling, given.dtype, given.world.device)
    return Embedding(pooled, given.config, used.own.model.truncate_dim, given.data.corpus)


class Embedding(Task):
    def __init__(
        self,
        pooled: Pooled,
        config: Config,
        dimension: int | None = None,
        corpus: Corpus | None = None,
    ) -> None:
        """`dimension` is that to which the model's users cut an embedding, if they do."""
        self.dimension, self.corpus = dimension, corpus
        self.module = self.pooled = pooled
        assert isinstance(config.task, EmbeddingSpec)
        self.settings, self.seed = config.task, config.train.seed

    def verify(self, forward: Forward) -> list[str]:
        self.batching = self.pooled.choose_batching(forward)
        return batching_warnings(self.batching)

    def search_in(self, corpus: Corpus | None) -> None:
        self.corpus = corpus

    def work(self, examples: Examples, indices: Sequence[int], step: int) -> Work:
        rows, size = [Row.of(examples, i) for i in indices], self.settings.group_size
        groups = [row.drawn(size, self.seed, step, i) for row, i in zip(rows, indices, strict=True)]
        table = _Table(rows, groups, pool=False)
        return Work(
            self._samples(table.texts), lambda *given: self._losses(table, *given), joint=True
        )

    def evaluation(self, examples: Examples) -> EvaluationWork:
        """Each query searches the passages of all held-out rows, and the corpus."""
        joined = Joined.of(examples)
        rows, figures = joined.rows, dict[str, Tensor]()
        table = _Table(rows, [row.positives[:1] + row.negatives for row in rows], pool=True)
        rivals: CorpusRivals | None = None

        def search(vectors: Tensor, outputs: Callable[[Samples], Tensor]) -> None:
            nonlocal rivals
            assert self.corpus
            positives = [[table.columns[n] for n in own] for own in table.relevant]
            dimensions = self.dimension or vectors.shape[1], self.loss_dimensions(vectors.shape[1])
            scaling = self.comparable, self.settings.temperature
            rivals = CorpusRivals(vectors, table.queries, positives, *dimensions, *scaling)
            own = {part.text for row in rows for part in row.passages}
            for chunk in self.corpus.chunks(CORPUS_AT_ONCE, without=own):
                rivals.add(outputs(self._samples(chunk)))
            rivals.spare([row.stands_alone for row in rows])

        def score(vectors: Tensor) -> dict[str, Tensor]:
            losses, ranks, sizes = [], [], []
            for share in torch.arange(len(rows)).split(1 + _SCORES_AT_ONCE // len(vectors)):
                places = share.tolist()
                losses.append(self._losses(table, vectors, places, rivals))
                scores = self._scores(table, vectors[:, : self.dimension], places).cpu()
                for place, own, counts in zip(places, scores, table.negatives(places), strict=True):
                    found = ranking.ranks(own[table.relevant[place]], own[counts])
                    ranks.append(rivals.ranks(place, found) if rivals else found)
                    sizes.append(
                        len(found) + int(counts.sum()) + (rivals.sizes[place] if rivals else 0)
                    )
            figures.update(
                loss=torch.cat(losses), **ranking.of_queries(ranks, self.settings.metrics)
            )
            return ranking.parts(joined, figures | {POOL_SIZE: torch.tensor(sizes)})

        return EvaluationWork(
            self._samples(table.texts),
            score,
            joined.weights,
            search if self.corpus else None,
            lambda: ranking.by_query(joined, figures[self.settings.query_metric]),
        )

    def loss_dimensions(self, width: int) -> list[int]:
        return self.settings.matryoshka or [self.dimension or width]

    def comparable(self, vectors: Tensor) -> Tensor:
        """Their products are the similarities."""
        return functional.normalize(vectors, dim=1) if self.settings.normalize else vectors

    def _samples(self, texts: Sequence[Part]) -> Samples:
        def run(forward: Forward, micro_step: MicroStep, rank: int) -> Tensor:
            return forward(self.pooled.batch([texts[number] for number in micro_step[rank]]))

        lengths = [[len(text.ids)] for text in texts]
        return Samples(lengths, run, self.pooled.batcher.mode, self.pooled.batcher.chunk)

    def _scores(self, table: _Table, vectors: Tensor, places: list[int]) -> Tensor:
        vectors = self.comparable(vectors)
        queries = on_device([table.queries[place] for place in places], vectors.device)
        passages, spread = (
            on_device(one, vectors.device) for one in (table.distinct, table.spread)
        )
        return (vectors[queries] @ vectors[passages].T)[:, spread] / self.settings.temperature

    def _losses(
        self, table: _Table, vectors: Tensor, places: list[int], rivals: CorpusRivals | None = None
    ) -> Tensor:
        device = vectors.device
        members = [torch.tensor(table.members[place]) for place in places]
        own = on_device(torch.nn.utils.rnn.pad_sequence(members, True, -1), device)
        targets = own[:, :1]
        ignored = ~on_device(table.negatives(places), device).scatter(1, targets, True)
        by_dimension = []
        for dimension in self.loss_dimensions(vectors.shape[1]):
            scores = self._scores(table, vectors[:, :dimension], places)
            candidates = scores.masked_fill(ignored, -math.inf)
            if rivals:  # One score stands for all of the corpus.
                candidates = torch.cat([candidates, rivals.masses[dimension][places, None]], 1)
            losses = functional.cross_entropy(candidates, targets[:, 0], reduction="none")
            if self.settings.distill:
                in_group = scores.gather(1, own.clamp(min=0)).masked_fill(own < 0, -math.inf)
                losses = losses + ranking.distillation(in_group, [table.groups[n] for n in places])
            by_dimension.append(losses)
        return torch.stack(by_dimension).mean(0)
