"""What `predict` needs of a task."""

from collections.abc import Iterator, Sequence
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from pydantic import BaseModel, Field, NonNegativeFloat, PositiveInt

from launcher.data.cache import Part
from launcher.errors import InputError
from launcher.inference.trained import Trained

if TYPE_CHECKING:
    from launcher.inference.loading import LoadedModel

Layout = int | list[int] | dict[str, int | list[int]]
"""A row's prediction, with the number of one of its sequences in the place of each result."""


class Decoding(BaseModel):
    max_new_tokens: PositiveInt = 512
    temperature: NonNegativeFloat = Field(default=0, allow_inf_nan=False)
    top_p: float = Field(default=1, gt=0, le=1)
    seed: int = 0
    batch_size: PositiveInt = 64


class EncodedRow(NamedTuple):
    layout: Layout
    parts: list[Part]
    columns: list[str]
    """Those that the model sees."""


class SequenceResult(NamedTuple):
    value: Any
    cut_off: bool = False


class Computation(Protocol):
    def batches(self) -> Iterator[list[int]]:
        """The numbers of all sequences. They follow from the rows and the options alone."""

    def results(self, batch: list[int]) -> list[SequenceResult]: ...


class Predictor(Protocol):
    """It is made from a `Trained` and a `Decoding`, and imports no torch until `start`."""

    new_token_ids: list[int]

    def encode(self, record: dict[str, Any], columns: dict[str, str]) -> EncodedRow:
        """`columns` are as `data.columns`. Raises `BadRow`."""

    def start(self, loaded: "LoadedModel", parts: Sequence[Part]) -> Computation: ...


def predictor_for(trained: Trained, decoding: Decoding) -> Predictor:
    task = trained.config.task
    if not task.predictor:
        raise InputError(
            f"Only the code of {task.name} knows what its model is given and what comes out. Load "
            "the result with PEFT."
        )
    predictor: Predictor = resolve_name(task.predictor)(trained, decoding)
    return predictor
