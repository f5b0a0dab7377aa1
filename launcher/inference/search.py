"""A bi-encoder's predictions are embeddings, and a reranker's are scores."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from launcher.artifacts import sentence
from launcher.artifacts.usage import BiEncoderUsage
from launcher.data import retrieval
from launcher.data.cache import Part
from launcher.data.cells import BadRow, UnknownColumns, shown
from launcher.data.retrieval_tokens import PairEncoder, RetrievalEncoder
from launcher.inference.predictor import Computation, Decoding, EncodedRow, Layout, SequenceResult
from launcher.inference.trained import Trained

if TYPE_CHECKING:
    from torch import Tensor

    from launcher.inference.loading import LoadedModel

_TOKENS_AT_ONCE = 8192


class _SearchPredictor:
    encoder_class = RetrievalEncoder

    def __init__(self, trained: Trained, decoding: Decoding) -> None:
        self._trained, self._rows = trained, decoding.batch_size
        self._encoder = self.encoder_class(trained.config, trained.plan.model, trained.plan.data)
        self.new_token_ids = self._encoder.new_token_ids

    def _parts(self, row: retrieval.Search) -> list[Part]:
        texts = [[one] if isinstance(one, str) else one for one in row.passages.values()]
        return self._encoder.in_use(row.query or "", row.instruction, [*itertools.chain(*texts)])


class EmbeddingPredictor(_SearchPredictor):
    def encode(self, record: dict[str, Any], columns: dict[str, str]) -> EncodedRow:
        row = retrieval.parse_search(record, columns)
        texts = ({} if row.query is None else {row.names["query"]: row.query}) | row.passages
        if not texts:
            raise UnknownColumns(
                f'none of the columns {shown(record)} is a "query" or a "text". Say which is, as '
                "in data.columns.query=NAME or data.columns.pos=NAME."
            )
        parts = self._parts(row)[row.query is None :]
        if not all(len(part.ids) for part in parts):
            raise BadRow("the tokenizer makes no token of one of its texts.")
        return EncodedRow(_layout(texts), parts, [*row.names.values(), *row.passages])

    def start(self, loaded: "LoadedModel", parts: Sequence[Part]) -> Computation:
        from torch.nn import functional

        from launcher.tasks.pooling import Pooled

        trained = self._trained
        used = BiEncoderUsage.of(trained.config, trained.plan.model, trained.files)
        saved = sentence.SentenceFiles(trained.files, "RUN", str(trained.files))
        pooled = Pooled(loaded.model, used.pooling, loaded.dtype, loaded.device)
        pooled.choose_batching(pooled)

        def embed(batch: Sequence[Part]) -> "Tensor":
            """As sentence-transformers does, which cuts an embedding after it has normalized it."""
            vectors = pooled(pooled.batch(batch))
            vectors = functional.normalize(vectors) if "Normalize" in saved.modules else vectors
            return vectors[:, : saved.model.truncate_dim]

        return _Passes(parts, embed, 1 if pooled.batcher.mode == "single" else self._rows)


class ScorePredictor(_SearchPredictor):
    encoder_class = PairEncoder

    def encode(self, record: dict[str, Any], columns: dict[str, str]) -> EncodedRow:
        row = retrieval.parse_search(record, columns)
        if row.query is None or not row.passages:
            raise UnknownColumns(
                f'a score is of a "query" and a "text", but the columns are {shown(record)}. Say '
                "which is which, as in data.columns.query=NAME data.columns.pos=NAME."
            )
        parts = self._parts(row) if any(one != [] for one in row.passages.values()) else []
        return EncodedRow(_layout(row.passages), parts, [*row.names.values(), *row.passages])

    def start(self, loaded: "LoadedModel", parts: Sequence[Part]) -> Computation:
        from launcher.tasks.reranker import Classifier
        from launcher.tasks.sft import Sft

        trained, given = self._trained, (loaded.model, loaded.dtype, loaded.device)
        if trained.config.task.model_kind(trained.plan.model) == "SEQ_CLS":
            return _Passes(parts, Classifier(*given), self._rows)
        scorer = Sft(*given)
        scorer.verify(scorer.module)

        def score(batch: Sequence[Part]) -> "Tensor":
            return scorer.samples_of([batch], logits=True).run(scorer.module, [[0]], 0)

        return _Passes(parts, score, 1 if scorer.batcher.mode == "single" else self._rows)


@dataclass(frozen=True)
class _Passes:
    parts: Sequence[Part]
    forward: Callable[[Sequence[Part]], "Tensor"]
    rows: int

    def batches(self) -> Iterator[list[int]]:
        lengths = [len(part.ids) for part in self.parts]
        order, start = sorted(range(len(lengths)), key=lambda n: -lengths[n]), 0
        while start < len(order):
            size = max(1, min(self.rows, _TOKENS_AT_ONCE // lengths[order[start]]))
            yield order[start : (start := start + size)]

    def results(self, batch: list[int]) -> list[SequenceResult]:
        values = self.forward([self.parts[number] for number in batch]).float().cpu().numpy()
        # With the few digits that tell a float32 from its neighbours.
        return [SequenceResult(one.astype(str).astype(float).tolist()) for one in values]


def _layout(texts: dict[str, str | list[str]]) -> Layout:
    """That of the row's columns. A single column needs no name."""
    numbers = itertools.count()
    layout: dict[str, int | list[int]] = {
        name: next(numbers) if isinstance(one, str) else [next(numbers) for _ in one]
        for name, one in texts.items()
    }
    return layout if len(layout) > 1 else next(iter(layout.values()))
