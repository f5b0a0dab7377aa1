"""The prompt that training gave a row, and the text of an answer to it.

A row gets a made-up answer and goes through training's own code. Its prompt is all that comes
before the first trained token, so it cannot differ from training's.
"""

from collections.abc import Sequence
from typing import NamedTuple

from launcher.data import shapes
from launcher.data.cells import UnknownColumns
from launcher.data.questions import answered
from launcher.data.shapes import Conversation
from launcher.data.tokens import Encoder
from launcher.data.turns import Message
from launcher.inference.trained import Trained


class Asked(NamedTuple):
    text: str
    ids: list[int]
    continues: bool = False
    """It is a plain text, and no conversation."""


def of_messages(messages: list[Message]) -> Conversation:
    return Conversation(messages, [], [])


class Prompter:
    def __init__(self, trained: Trained) -> None:
        self.encoder = Encoder(trained.config, trained.plan.model, trained.plan.data)
        self.tokenizer = self.encoder.tokenizer
        self.has_template = bool(self.tokenizer.chat_template)

    def ask(self, row: shapes.Row) -> Asked:
        """Raises `BadRow`."""
        if isinstance(row, str):
            return Asked(*self.encoder.opening(row), continues=True)
        if not self.has_template:
            raise UnknownColumns(
                "this model was trained on plain text, and has no chat template. Give it rows with "
                'a "text" to continue.'
            )
        return Asked(*self.encoder.prompt(answered(row)))

    def text(self, answer: Sequence[int], after: Sequence[int] = ()) -> str:
        """`after` is the text that it continues, without which its first space could be lost."""
        before = [*after[-4:]]
        decoded, start = (self.tokenizer.decode(ids) for ids in ([*before, *answer], before))
        return str(decoded[len(start) :] if decoded.startswith(start) else self.text(answer))
