"""The description of training a bi-encoder."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from pydantic import Field, PositiveFloat, PositiveInt

from launcher.config.fields import Conflict
from launcher.config.task import ModelKind, Pooling
from launcher.tasks.retrieval import RetrievalSpec

if TYPE_CHECKING:
    from launcher.config.schema import Config


class EmbeddingSpec(RetrievalSpec):
    pooling: Pooling | None = None
    """How token states are pooled into an embedding. The default is the model's own, or else `mean`
    for encoders and `last` for decoders."""
    normalize: bool = True
    """Normalize the embeddings, so that similarity is the cosine and not the dot product."""
    temperature: PositiveFloat = 0.02
    """The temperature by which similarities are divided in the loss."""
    matryoshka: list[PositiveInt] = Field(default_factory=list)
    """The dimensions for Matryoshka training. The loss is averaged over the embeddings cut to each
    of them."""

    encoder = "launcher.data.retrieval_tokens:RetrievalEncoder"
    implementation = "launcher.tasks.embedding:build"
    predictor = "launcher.inference.search:EmbeddingPredictor"
    metrics = dict.fromkeys(["recall@1", "recall@10", "recall@100", "mrr", "ndcg@10"], True)
    learning_rates = (1e-4, 2e-5)
    model_options = RetrievalSpec.model_options | {"pooling", "normalize"}
    reads_sentence_modules = True

    @property
    def sequences_per_example(self) -> int:
        return 1 + self.group_size

    @property
    def sequences_together(self) -> int:
        return 1

    def model_kind(self, model: Any) -> ModelKind:
        return "FEATURE_EXTRACTION"

    def conflicts(self, config: "Config") -> Iterator[Conflict]:
        if len(set(self.matryoshka)) < len(self.matryoshka):
            yield ("task.matryoshka",), "names a dimension twice."
        yield from super().conflicts(config)

    def row_problem(self, config: "Config", row: Any) -> str | None:
        if row.negatives or config.train.batch_size > 1 or self.mine:
            return None
        return (
            "the row has no negative, and with train.batch_size 1 no other row gives it one, so it "
            "would teach nothing. Raise train.batch_size, or add negatives."
        )


SPEC = EmbeddingSpec
