"""The `task:` section."""

from collections.abc import Iterator
from typing import Literal

from pydantic import Field, PositiveFloat, PositiveInt

from launcher.config.data import DataConfig
from launcher.config.fields import Conflict, Reference, Section

TaskType = Literal["sft", "dpo", "embedding", "reranker"]
Pooling = Literal["cls", "mean", "last"]

RETRIEVAL = ("embedding", "reranker")
METRICS = {
    "sft": (),
    "dpo": ("accuracy", "margin"),
    "embedding": ("recall@1", "recall@10", "recall@100", "mrr", "ndcg@10"),
    "reranker": ("mrr", "ndcg@10"),
}
"""What an evaluation gives besides the loss."""

_ONLY_FOR = {
    "loss": ("sft",),
    "beta": ("dpo",),
    "question": ("reranker",),
    **dict.fromkeys(["pooling", "normalize", "temperature", "matryoshka"], ("embedding",)),
}


class TaskConfig(Section):
    """What the model learns."""

    type: TaskType = "sft"
    """Supervised fine-tuning, preference tuning, a bi-encoder or a reranker."""
    loss: Reference | None = None
    """`sft`: your function from each token's values to its loss."""
    beta: PositiveFloat = 0.1
    """`dpo`: how strongly the model is held to the one that the run started with."""
    group_size: PositiveInt = 8
    """`embedding`, `reranker`: a query's positive and negatives in one step, at most."""
    distill: bool = False
    """`embedding`, `reranker`: also learn from the rows' `pos_scores` and `neg_scores`."""
    query_instruction: str | None = None
    """`embedding`, `reranker`: put directly before each query. By default the model's own."""
    passage_instruction: str | None = None
    """`embedding`, `reranker`: put directly before each passage. By default the model's own."""
    query_max_length: PositiveInt | None = None
    """`embedding`, `reranker`: the most tokens of a query, with its instruction."""
    passage_max_length: PositiveInt | None = None
    """`embedding`, `reranker`: the most tokens of a passage, with its instruction."""
    pooling: Pooling | None = None
    """`embedding`: by default the model's own, else `mean` for encoders and `last` for decoders."""
    normalize: bool = True
    """`embedding`: compare by cosine, not by dot product."""
    temperature: PositiveFloat = 0.02
    """`embedding`: similarities are divided by this."""
    matryoshka: list[PositiveInt] = Field(default_factory=list)
    """`embedding`: average the loss over embeddings cut to these dimensions."""
    question: str | None = None
    """`reranker`: what a language model is asked. By default its own, else FlagEmbedding's."""

    @property
    def sequences_per_example(self) -> int:
        """The most that a step takes of one row."""
        sizes = {"dpo": 2, "reranker": self.group_size, "embedding": 1 + self.group_size}
        return sizes.get(self.type, 1)

    @property
    def sequences_together(self) -> int:
        """The most that must share a micro-batch."""
        return 1 if self.type == "embedding" else self.sequences_per_example


def conflicts(task: TaskConfig, data: DataConfig, batch_size: int) -> Iterator[Conflict]:
    for name, value in task.model_dump(exclude_defaults=True, exclude={"type"}).items():
        if task.type not in (types := _ONLY_FOR.get(name, RETRIEVAL)):
            yield (
                (f"task.{name}", "task.type"),
                f"is for {' and '.join(types)}, but task.type is {task.type}. Change one of them.",
            )
        elif name == "matryoshka" and len(set(value)) < len(value):
            yield ("task.matryoshka",), "names a dimension twice."
    if data.train_on_prompt and task.type != "sft":
        yield ("data.train_on_prompt", "task.type"), f"is for sft, not {task.type}. Leave it out."
    if data.template and task.type in RETRIEVAL:
        yield (
            ("data.template", "task.type"),
            f"is not used by {task.type}. Set task.query_instruction for text before a query.",
        )
    alone = task.type == "reranker" or (task.type == "embedding" and batch_size == 1)
    if alone and task.group_size == 1:
        yield ("task.group_size",), "1 leaves a query no negative, so nothing would be learnt."
