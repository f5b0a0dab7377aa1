"""`task.mine`."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from launcher.config.fields import PathOrName, Section, switched

RETRIEVER, TEACHER = "task.mine.model", "task.mine.teacher"


class MineConfig(Section):
    """A stage before training, which finds [hard negatives](search.md#hard-negatives)."""

    negatives: NonNegativeInt = Field(default=7, le=1000)
    """How many are added to each training row."""
    model: PathOrName | None = None
    """The retriever: a bi-encoder's folder or its name on the hub. The default is the model that
    training starts from."""
    ranks: list[PositiveInt] = Field(default=[1, 100], min_length=2, max_length=2)
    """The first and the last rank that a negative may have. Known positives, and passages within
    the margin, are not counted."""
    pick: Literal["top", "random"] = "top"
    """Which of those ranks are taken."""
    margin: Annotated[float, Field(gt=-1, lt=1)] | None = 0.05
    """A negative must score below the query's weakest positive by this share of that score, or it
    may be an unknown positive. null takes passages of any score."""
    teacher: PathOrName | None = None
    """A reranker that scores every row's passages, for `task.distill`."""
    depth: PositiveInt = Field(default=100, le=1000)
    """For a reranker, how many of the retriever's top passages each held-out query is scored on."""

    @model_validator(mode="after")
    def _has_room(self) -> "MineConfig":
        first, last = self.ranks
        if last > 10_000:
            raise ValueError("ranks can go up to 10,000")
        if last - first + 1 < max(self.negatives, 1):
            raise ValueError(f"ranks {first} to {last} are too few for {self.negatives} negatives")
        return self


MineOrSwitch = Annotated[
    MineConfig | None, BeforeValidator(switched, json_schema_input_type=MineConfig | bool | None)
]
