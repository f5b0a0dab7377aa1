"""What a user's own loss or task is written against. See docs/extending.md.

Importing this module does not import torch.
"""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict

from launcher.data.cells import BadRow

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["BadRow", "CustomTask", "LabelTokens", "Prediction", "TokenSequence"]


@dataclass(frozen=True)
class LabelTokens:
    """What `task.loss` gets: some trained tokens of any examples, one entry for each token."""

    log_probs: "Tensor"
    """The model's log-probability of each token. Its negative is the cross-entropy."""
    labels: "Tensor"
    """The tokens' ids."""
    positions: "Tensor"
    """Which of its example's trained tokens each is, from 0."""
    counts: "Tensor"
    """How many trained tokens its example has."""
    _logits: Callable[[], "Tensor"] = field(repr=False)

    @property
    def logits(self) -> "Tensor":
        """Of shape (tokens, vocabulary). A loss that reads them computes the head twice."""
        return self._logits()


@dataclass(frozen=True)
class TokenSequence:
    """One sequence that goes through the model."""

    ids: Sequence[int]
    loss_mask: Sequence[bool]
    """For each token, whether the loss gets its log-probability. The first token has none."""
    target: float = 0.0
    """Any number that the loss needs, such as a label or a weight. It is stored as float32."""

    @classmethod
    def of(
        cls, tokenizer: Any, prompt: str | list[dict[str, Any]], answer: str, target: float = 0.0
    ) -> "TokenSequence":
        """A prompt, then an answer whose tokens are scored. No end token is added.

        The prompt is plain text, or a list of messages for the model's chat template.
        """
        if isinstance(prompt, str):
            before = tokenizer.encode(prompt)
            if before[-1:] == [tokenizer.eos_token_id] == tokenizer.encode("a")[-1:]:
                before.pop()  # This tokenizer ends every text.
        else:
            text = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
            before = tokenizer.encode(text, add_special_tokens=False)
        scored = tokenizer.encode(answer, add_special_tokens=False)
        return cls(before + scored, [False] * len(before) + [True] * len(scored), target)


@dataclass(frozen=True)
class Prediction:
    """What the model made of one `TokenSequence`."""

    log_probs: "Tensor"
    """Of the tokens in its loss mask."""
    labels: "Tensor"
    """Those tokens' ids."""
    target: float


class CustomTask(BaseModel):
    """The base of a task of your own, on a causal language model.

    Annotated attributes are its options, which are given in the `task:` section.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, protected_namespaces=())

    metrics: ClassVar[Mapping[str, Literal["higher", "lower"]]] = {}
    """The names that `measure` returns, and for each which way is better."""

    @abstractmethod
    def encode(self, row: dict[str, Any], tokenizer: Any) -> TokenSequence | list[TokenSequence]:
        """The sequences of the row's example. `[]` leaves it out, and `BadRow` refuses it."""

    @abstractmethod
    def loss(self, predictions: list[Prediction]) -> "Tensor":
        """One example's loss, from a prediction for each of its sequences."""

    def measure(self, predictions: list[Prediction]) -> Mapping[str, Any]:
        """One held-out example's number for each of `metrics`. Their means are reported."""
        return {}

    def prompt(self, row: dict[str, Any]) -> Any:
        """Rows that are equal in this stay in the same split. By default it is the whole row."""
        return row
