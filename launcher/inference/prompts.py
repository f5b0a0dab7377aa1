"""The prompt that training gave a row, and the text of an answer to it.

A row gets a made-up answer and goes through training's own code. Its prompt is all that comes
before the first trained token, so it cannot differ from training's.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from launcher.config.data import COLUMNS
from launcher.data import columns as find_columns
from launcher.data import preferences, shapes
from launcher.data.cells import BadRow, UnknownColumns, shown
from launcher.data.ledger import Ledger
from launcher.data.shapes import Conversation
from launcher.data.tokens import Encoder
from launcher.data.turns import Message, read_turns
from launcher.inference.trained import Trained

_ANSWER = {"role": "assistant", "content": "Yes"}


class Asked(NamedTuple):
    text: str
    ids: list[int]
    continues: bool = False
    """It is a plain text, and no conversation."""


def question(record: dict[str, Any], columns: dict[str, str]) -> tuple[shapes.Row, list[str]]:
    """The row without the answer that it ends in, if it has one. Also the columns that are read."""
    filled = {name: cell for name, cell in record.items() if cell is not None}
    if preferences.is_header(filled, columns):
        chosen = preferences.parse(record, columns, _Lenient()).chosen
        first = next(iter(chosen.trained), len(chosen.messages) - 1)
        return chosen._replace(messages=chosen.messages[:first]), []
    found = find_columns.find(filled, COLUMNS, columns)
    # The user's names go first, as in training.
    named = [part for part in ("messages", "prompt", "text") if part in found]
    named.sort(key=lambda part: columns.get(part) != found[part])
    asking = find_columns.find(record, COLUMNS, columns)
    nulls = [
        asking[part] for part in ("messages", "prompt") if part in asking and part not in found
    ]
    if nulls and named in ([], ["text"]) and not ("text" in columns and named):
        raise BadRow(f'"{nulls[0]}" is null.')
    if not named:
        raise UnknownColumns(
            f"none of the columns {shown(record)} is a prompt, a conversation or a text. Say which "
            "is, as in data.columns.prompt=NAME."
        )
    if named[0] == "text":
        return shapes.parse({"text": filled[found["text"]]}, {}), [found["text"]]
    names = {part: name for part, name in found.items() if part not in ("completion", "reasoning")}
    for part in ("text", *(("prompt", "input") if named[0] == "messages" else ("messages",))):
        names.pop(part, None)
    parts, ledger = shapes.parts_of(filled, names, columns), _Lenient()
    if "messages" in parts:
        turns = [turn for turn, _ in read_turns(parts["messages"], names["messages"], ledger)]
        parts["messages"] = [*turns, _ANSWER]
    else:
        parts["completion"] = _ANSWER["content"]
    row = shapes.conversation(parts, names | {"completion": "completion"}, ledger)
    return without_answer(row._replace(messages=row.messages[:-1])), [
        name for part, name in names.items() if part not in parts
    ]


def without_answer(row: Conversation) -> Conversation:
    messages = row.messages[: len(row.messages) - (row.messages[-1]["role"] == "assistant")]
    if all(message["role"] == "system" for message in messages):
        raise BadRow("the conversation has nothing to answer.")
    return row._replace(messages=messages)


def of_messages(messages: list[Message]) -> Conversation:
    return Conversation(messages, [], [])


class _Lenient(Ledger):
    """A column that would spoil training is merely carried along here."""

    def leave(self, *_: Any, **__: Any) -> None:
        pass

    def leave_fields(self, *_: Any, **__: Any) -> None:
        pass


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
        answered = row._replace(messages=[*row.messages, _ANSWER], trained=[len(row.messages)])
        return Asked(*self.encoder.prompt(answered))

    def text(self, answer: Sequence[int], after: Sequence[int] = ()) -> str:
        """`after` is the text that it continues, without which its first space could be lost."""
        before = [*after[-4:]]
        decoded, start = (self.tokenizer.decode(ids) for ids in ([*before, *answer], before))
        return str(decoded[len(start) :] if decoded.startswith(start) else self.text(answer))
