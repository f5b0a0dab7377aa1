"""Rows as questions: without an answer, or with one that is only there to compare with."""

import json
from collections.abc import Collection
from typing import Any, NamedTuple

import xxhash

from launcher.config.data import COLUMNS
from launcher.data import columns as find_columns
from launcher.data import meanings, preferences, shapes
from launcher.data.cells import BadRow, UnknownColumns, as_text, shown
from launcher.data.ledger import Ledger, LenientLedger
from launcher.data.shapes import Conversation
from launcher.data.turns import read_turns, spelt_turns

_ANSWER = {"role": "assistant", "content": "Yes"}
_ASKING = ("messages", "prompt", "text")
_EXPECTED = {"completion": ("answer", "solution", "ground_truth", *COLUMNS["completion"])}


class PromptRow(NamedTuple):
    """A row to sample answers to."""

    asked: shapes.Row
    text: str | None
    """Its prompt, unless that was written as turns."""
    expected: str | None
    cells: dict[str, Any]
    """Its columns, but for the prompt."""

    @property
    def for_rewards(self) -> dict[str, Any]:
        asked = self.asked
        turns = [{"role": "user", "content": asked}] if isinstance(asked, str) else asked.messages
        messages = [_with_input(turn) for turn in turns]
        prompt = messages if self.text is None else self.text
        return {
            "prompt": prompt,
            "messages": messages,
            "expected": self.expected,
            "cells": self.cells,
        }

    @property
    def as_training_row(self) -> shapes.Row:
        return self.asked if isinstance(self.asked, str) else answered(self.asked)

    @property
    def has_empty_prompt(self) -> bool:
        return isinstance(self.asked, Conversation) and self.asked.has_empty_prompt


def _with_input(turn: dict[str, Any]) -> dict[str, Any]:
    content = "\n\n".join(filter(None, [turn["content"], turn.get("input")]))
    return {key: value for key, value in turn.items() if key != "input"} | {"content": content}


def is_header(names: Collection[str], columns: dict[str, str]) -> bool:
    return not find_columns.find(names, COLUMNS, columns).keys().isdisjoint(_ASKING)


def parse(
    value: Any, columns: dict[str, str], ledger: Ledger | None = None, all_are_read: bool = True
) -> PromptRow:
    """With `all_are_read`, the user's rewards get every column."""
    ledger = ledger or Ledger()
    record = ledger.open(value, columns)
    asked, read = question(record, columns)
    filled = [name for name, cell in record.items() if cell is not None]
    names = find_columns.find(filled, COLUMNS, columns)
    written = [names[part] for part in _ASKING if names.get(part) in (read or filled)][:1]
    prompt = spelt_turns(record[written[0]], written[0]) if written else []
    cells = {name: cell for name, cell in record.items() if name != "prompt"}
    column = find_columns.find(filled, _EXPECTED, columns).get("completion")
    left = {name: cell for name, cell in cells.items() if name not in (*read, *written, column)}
    texts = [asked] if isinstance(asked, str) else asked.texts
    # Verdicts and reasoning belong to an answer, which is not trained here.
    unseen = ("media", *("input", "system", "history", "tools") * (not all_are_read))
    named = [
        name for name, cell in left.items() if meanings.of(name, cell, "chat", texts) in unseen
    ]
    named += meanings.options(left, texts) * (not all_are_read)
    ledger.leave({name: left[name] for name in named}, "chat", texts, columns, {})
    ledger.unused.update(() if all_are_read else left)
    expected = spelt_turns(record[column], column) if column else prompt
    if isinstance(expected, list | dict):
        text = _last_answer(expected)
    else:
        text = as_text(expected, column) if column else None
    return PromptRow(asked, None if isinstance(prompt, list) else str(prompt), text, cells)


def _last_answer(value: Any) -> str | None:
    """Of a cell that holds turns. Other lists and objects are for the user's rewards alone."""
    try:
        last, _ = read_turns(value, "", LenientLedger())[-1]
    except BadRow:
        return None
    return last["content"] if last["role"] == "assistant" else None


def content_hash(row: PromptRow) -> int:
    content = json.dumps([shapes.content_hash(row.asked), row.cells], sort_keys=True, default=str)
    return xxhash.xxh3_64_intdigest(content.encode())


def answered(row: Conversation) -> Conversation:
    """With a made-up answer, as the one turn to train."""
    return row._replace(messages=[*row.messages, _ANSWER], trained=[len(row.messages)])


def question(record: dict[str, Any], columns: dict[str, str]) -> tuple[shapes.Row, list[str]]:
    """The row without the answer that it ends in, if it has one. Also the columns that are read."""
    filled = {name: cell for name, cell in record.items() if cell is not None}
    if preferences.is_header(filled, columns):
        chosen = preferences.parse(record, columns, LenientLedger()).chosen
        first = next(iter(chosen.trained), len(chosen.messages) - 1)
        return chosen._replace(messages=chosen.messages[:first]), []
    found = find_columns.find(filled, COLUMNS, columns)
    # The user's names go first, as in training.
    named = [part for part in _ASKING if part in found]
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
    parts, ledger = shapes.parts_of(filled, names, columns), LenientLedger()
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
