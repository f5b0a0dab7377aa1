"""A bi-encoder's predictions are embeddings, and a reranker's are scores."""

import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from launcher.artifacts.usage import BiEncoderUsage
from launcher.data import retrieval
from launcher.data.cache import Part
from launcher.data.cells import BadRow, UnknownColumns, shown
from launcher.data.retrieval_tokens import PairEncoder, RetrievalEncoder
from launcher.errors import RunError
from launcher.inference.passes import TOKENS_AT_ONCE, SortedPasses
from launcher.inference.predictor import Computation, Decoding, EncodedRow, Layout
from launcher.inference.trained import Trained

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from launcher.inference.loading import LoadedModel

_TOKENS_ON_A_CPU = 1024
"""More would not fit its caches."""


Forward = tuple[Callable[[Sequence[Part]], "Tensor"], bool]
"""What gives a batch its results, and whether that takes several sequences."""


class _SearchPredictor:
    encoder_class = RetrievalEncoder

    def __init__(self, trained: Trained, decoding: Decoding) -> None:
        self._trained, self._rows = trained, decoding.batch_size
        self._encoder = self.encoder_class(trained.config, trained.plan.model, trained.plan.data)
        self.new_token_ids = self._encoder.new_token_ids

    def start(self, loaded: "LoadedModel", parts: Sequence[Part]) -> Computation:
        forward, takes_several = self._forward(loaded)
        return SortedPasses(parts, forward, self._rows if takes_several else 1)

    def _forward(self, loaded: "LoadedModel") -> Forward:
        raise NotImplementedError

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

    def _forward(self, loaded: "LoadedModel") -> Forward:
        from torch.nn import functional

        from launcher.tasks.pooling import Pooled

        trained = self._trained
        used = BiEncoderUsage.of(trained.config, trained.plan.model, trained.plan.data.tokenizer)
        normalizes = self._normalizes(used)
        pooled = Pooled(loaded.model, used.pooling, loaded.dtype, loaded.device)
        pooled.choose_batching(pooled)

        def embed(batch: Sequence[Part]) -> "Tensor":
            """As sentence-transformers does, which cuts an embedding after it has normalized it."""
            vectors = pooled(pooled.batch(batch))
            vectors = functional.normalize(vectors) if normalizes else vectors
            return vectors[:, : used.own.model.truncate_dim]

        return embed, pooled.batcher.mode != "single"

    def _normalizes(self, used: BiEncoderUsage) -> bool:
        return "Normalize" in used.own.modules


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

    def _forward(self, loaded: "LoadedModel") -> Forward:
        from launcher.tasks.classifier import Classifier
        from launcher.tasks.sft import Sft

        trained, given = self._trained, (loaded.model, loaded.dtype, loaded.device)
        if trained.config.task.model_kind(trained.plan.model) == "SEQ_CLS":
            return Classifier(*given), True
        scorer = Sft(*given)
        scorer.verify(scorer.module)

        def score(batch: Sequence[Part]) -> "Tensor":
            return scorer.samples_of([batch], logits=True).run(scorer.module, [[0]], 0)

        return score, scorer.batcher.mode != "single"


class _Loaded(_SearchPredictor):
    """A model that is loaded at once, for a caller that wants tensors."""

    def __init__(self, trained: Trained, device: "torch.device") -> None:
        from launcher.inference.loading import LoadedModel

        super().__init__(trained, Decoding(batch_size=TOKENS_AT_ONCE))
        loaded, self.device = LoadedModel.of(trained, self.new_token_ids, device), device
        loaded.merge_where_exact()
        self._run, takes_several = self._forward(loaded)
        self._rows = self._rows if takes_several else 1

    def _outputs(self, parts: Sequence[Part]) -> "Tensor":
        import torch

        tokens = TOKENS_AT_ONCE if self.device.type != "cpu" else _TOKENS_ON_A_CPU
        batches = list(SortedPasses(parts, self._run, self._rows, tokens).batches())
        with torch.no_grad():
            outputs = torch.cat([self._run([parts[n] for n in one]).float() for one in batches])
        if not outputs.isfinite().all():
            raise RunError(f"{self._trained.plan.model.name} gives values that are not finite.")
        return outputs[torch.tensor([*itertools.chain(*batches)]).argsort().to(self.device)]


class Retriever(_Loaded, EmbeddingPredictor):
    """The products of its embeddings are its similarities."""

    def __init__(self, trained: Trained, device: "torch.device", heeds_rows: bool) -> None:
        """With `heeds_rows`, a query's instruction takes the place of the model's."""
        super().__init__(trained, device)
        self._heeds_rows = heeds_rows

    def queries(self, asked: Sequence[tuple[str, str | None]]) -> "Tensor":
        texts, instructions = zip(*asked, strict=True)
        return self._embedded(self._encoder.alone("query", texts, instructions * self._heeds_rows))

    def passages(self, texts: Sequence[str]) -> "Tensor":
        return self._embedded(self._encoder.alone("passage", texts))

    def _embedded(self, sequences: list[list[int]]) -> "Tensor":
        from torch.nn import functional

        no_mask = np.zeros(0, np.bool_)
        vectors = self._outputs([Part(np.array(ids or [0]), no_mask) for ids in sequences])
        return functional.normalize(vectors) if self._by_cosine else vectors

    def _normalizes(self, used: BiEncoderUsage) -> bool:
        self._by_cosine = used.normalize
        return False


class Teacher(_Loaded, ScorePredictor):
    def scores(self, rows: Sequence[tuple[str, list[str]]]) -> "Tensor":
        """Of each query's passages, one after another."""
        pairs = (self._encoder.in_use(query, None, passages) for query, passages in rows)
        return self._outputs([*itertools.chain(*pairs)])


def _layout(texts: dict[str, str | list[str]]) -> Layout:
    """That of the row's columns. A single column needs no name."""
    numbers = itertools.count()
    layout: dict[str, int | list[int]] = {
        name: next(numbers) if isinstance(one, str) else [next(numbers) for _ in one]
        for name, one in texts.items()
    }
    return layout if len(layout) > 1 else next(iter(layout.values()))
