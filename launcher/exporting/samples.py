"""The rows on which an export is compared with the trained model."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from launcher.data import cache_key, rows, shapes
from launcher.data.cache import Examples, Prepared, Role
from launcher.data.preferences import Preference
from launcher.data.prepare import prepare
from launcher.data.questions import PromptRow
from launcher.data.reader import Reader
from launcher.data.turns import Message
from launcher.errors import InputError, RunError
from launcher.inference.prompts import Prompter, of_messages
from launcher.runs.folder import RunFolder

LONGEST = 2048
"""The most tokens of a prompt. The check runs on CPUs."""
_SCORED_IN_ALL, _SCORED_IN_A_ROW, _ROWS = 512, 64, 64
_OPENING = 80
"""Characters of a plain text."""
_SYSTEM = {"role": "system", "content": "Answer in a few words."}
_TURNS = [
    {"role": "user", "content": "What do herons eat?"},
    {"role": "assistant", "content": "Mostly fish."},
    {"role": "user", "content": "And in winter?"},
    {"role": "assistant", "content": "Mice, too."},
    {"role": "user", "content": 'Is that "usual"?\nSay why: 1, 2, 3.'},
]


@dataclass
class CheckQuestion:
    origin: str | None
    """A row's file and line. None for a made-up one, which may be quoted."""
    row: shapes.Row
    text: str
    ids: list[int]
    answer: list[int] = field(default_factory=list)
    """The trained model's, if this is one of the questions that are answered."""
    margins: list[float] = field(default_factory=list)
    """By how much each of those tokens beat the next best."""


class ScoredText(NamedTuple):
    ids: list[int]
    places: list[int]
    """Of the tokens that are scored."""
    sign: int = 1
    """A rejected answer should become less likely."""


@dataclass
class CheckRows:
    questions: list[CheckQuestion]
    """The made-up ones come first."""
    scored: list[ScoredText]
    kind: Literal["held-out", "training"]


def gather(run: RunFolder, prompter: Prompter, most: int) -> CheckRows:
    """Without the run's data, there are only made-up questions."""
    made_up: list[shapes.Row] = ["Herons stand in shallow water, where", "1, 2, 3,"]
    if prompter.has_template:
        turns = [_TURNS[:1], _TURNS[:3], _TURNS]
        made_up = [of_messages(one) for one in (*turns, *([_SYSTEM, *one] for one in turns))]
    found = CheckRows(
        [*filter(None, (_question(prompter, None, r) for r in made_up))], [], "held-out"
    )
    with suppress(InputError, RunError, OSError):
        data = _tokens(run)
        examples = data.eval or data.train
        found.kind = "held-out" if data.eval else "training"
        examples = examples.subset(np.arange(min(len(examples), max(_ROWS, 2 * most))))
        found.scored = list(_scored(examples))
        questions = (_question(prompter, *one) for one in _rows(run, examples))
        found.questions += list({one.text: one for one in questions if one}.values())[:most]
    return found


def _tokens(run: RunFolder) -> Prepared:
    config, plan = run.config(), run.plan()
    if Prepared.exists(plan.data.cache):
        return Prepared(plan.data.cache)
    data = plan.data.model_copy(update={"cache": plan.data.cache.parent})
    return prepare(config, plan.model, cache_key.pin(config, plan.model, data))


def _scored(examples: Examples) -> Iterator[ScoredText]:
    left = _SCORED_IN_ALL
    for index in range(len(examples)):
        for part in examples.parts(index) if left > 0 else ():
            if places := np.flatnonzero(part.mask[:LONGEST])[:_SCORED_IN_A_ROW].tolist():
                sign = -1 if part.role == Role.REJECTED else 1
                yield ScoredText(part.ids[: places[-1] + 1].tolist(), places, sign)
                left -= len(places)


def _rows(run: RunFolder, examples: Examples) -> Iterator[tuple[str, shapes.Row]]:
    """Each up to its last answer."""
    config, table = run.config(), examples.rows
    for number, file in enumerate(run.plan().data.files):
        own, reader = table[table["file"] == number], Reader(config, file)
        for content, _, record in rows.hashed(config, file) if len(own) else ():
            if record.line > own["line"].max():
                break
            if np.uint64(content) not in own["hash"]:
                continue
            row, origin = reader.parse(record), f"{file.path}:{record.line}"
            if isinstance(row, PromptRow):
                row = row.as_training_row
            row = row.chosen if isinstance(row, Preference) else row
            if isinstance(row, str):
                yield origin, row[:_OPENING].rpartition(" ")[0] or row[:_OPENING]
            elif row.trained and row.trained[-1]:
                messages = list(map(_as_sent, row.messages[: row.trained[-1]]))
                yield origin, row._replace(messages=messages, trained=[])


def _as_sent(message: Message) -> Message:
    """A request has no place for an Alpaca row's input. Ollama's templates cannot trim a text."""
    content = "\n\n".join(filter(None, [message["content"], message.get("input")])).strip()
    return {key: one for key, one in message.items() if key != "input"} | {"content": content}


def _question(prompter: Prompter, origin: str | None, row: shapes.Row) -> CheckQuestion | None:
    """Only one for which training's prompt is what the saved template gives."""
    tokenizer = prompter.tokenizer
    try:
        text = prompter.ask(row).text
        if not isinstance(row, str):
            options = {"tools": row.tools or None, "tokenize": False, **(row.options or {})}
            if text != tokenizer.apply_chat_template(
                row.messages, add_generation_prompt=True, **options
            ):
                return None
    except Exception:  # A template may raise anything.
        return None
    ids = tokenizer.encode(text, add_special_tokens=False)
    return CheckQuestion(origin, row, text, ids) if 0 < len(ids) <= LONGEST else None
