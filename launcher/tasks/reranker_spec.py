"""The description of training a reranker."""

from typing import Any

from launcher.config.task import ModelKind
from launcher.tasks.retrieval import RetrievalSpec


class RerankerSpec(RetrievalSpec):
    question: str | None = None
    """The question that a language model is asked about each query and passage. The default is the
    model's own, or else FlagEmbedding's."""

    encoder = "launcher.data.retrieval_tokens:PairEncoder"
    implementation = "launcher.tasks.reranker:build"
    predictor = "launcher.inference.search:ScorePredictor"
    metrics = dict.fromkeys(["mrr", "ndcg@10"], True)
    model_options = RetrievalSpec.model_options | {"question"}
    reranks = True

    @property
    def sequences_per_example(self) -> int:
        return self.group_size

    def model_kind(self, model: Any) -> ModelKind:
        from launcher.artifacts import files, kinds

        settings = files.read_settings(model.path)
        has_head = kinds.saved_as(settings, "ForSequenceClassification")
        return "SEQ_CLS" if kinds.is_encoder(settings) or has_head else "CAUSAL_LM"


SPEC = RerankerSpec
