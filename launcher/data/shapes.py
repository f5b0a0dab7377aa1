"""Tells a record's shape by its columns, and makes it a conversation or plain text."""

import json
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import xxhash

from launcher.config.data import COLUMNS
from launcher.data import meanings
from launcher.data.cells import (
    BadRow,
    UnknownColumns,
    as_text,
    decoded,
    fold,
    is_blank,
    listed,
    shown,
)
from launcher.data.columns import Names, columns_line, find
from launcher.data.ledger import Ledger, left_over
from launcher.data.turns import (
    Message,
    Turn,
    read_tools,
    read_turns,
    reasoning,
    speakers,
    spelt_turns,
)
from launcher.errors import did_you_mean

_PAIRS = {"instruction": "output", "prompt": "completion", "question": "answer"}
_PART_BY_NAME = {name: part for part, names in COLUMNS.items() for name in names}
_OPTIONS = "chat_template_kwargs"
_ALIKE = {
    "prompt": re.compile("question|query|problem|prompt|instruction|ask|request"),
    "completion": re.compile("answer|solution|response|reply|output|completion|summary|target"),
}


class Conversation(NamedTuple):
    messages: list[Message]
    trained: list[int]
    """The places in `messages` of the turns to learn."""
    tools: list[dict[str, Any]]
    options: dict[str, Any] | None = None
    """The row's `chat_template_kwargs`."""

    @property
    def uses_tools(self) -> bool:
        return bool(self.tools) or any(
            "tool_calls" in message or message["role"] == "tool" for message in self.messages
        )

    @property
    def texts(self) -> list[str]:
        """All that it says."""
        said = [text for turn in self.messages for key, text in turn.items() if key != "role"]
        return [x if isinstance(x, str) else str(x) for x in [*said, *self.tools]]

    @property
    def has_empty_prompt(self) -> bool:
        return any(
            m["role"] == "user" and not (m["content"].strip() or "input" in m)
            for m in self.messages
        )


Row = Conversation | str


def parse(value: Any, columns: dict[str, str], ledger: Ledger | None = None) -> Row:
    ledger = ledger or Ledger()
    record = ledger.open(value, columns)
    names = find_columns(record, columns)
    if not (columns or "messages" in names):
        _refuse_rivals(record, names)
    parts = parts_of(record, names, columns)
    names = {part: names[part] for part in parts}
    row: Row
    if "text" in parts:
        row = as_text(parts.pop("text"), names["text"])
    else:
        row = conversation(parts, names, ledger)
    used = {part: name for part, name in names.items() if part not in parts}
    if len(used) < len(record):
        _leave(record, used, row, columns, ledger)
    return row


def parts_of(
    record: dict[str, Any], names: dict[str, str], columns: dict[str, str]
) -> dict[str, Any]:
    parts = {part: record[name] for part, name in names.items()}
    if "input" in parts and _repeats_input(parts, names, columns):
        del parts["input"]
    return parts


def conversation(parts: dict[str, Any], names: dict[str, str], ledger: Ledger) -> Conversation:
    """Takes out of `parts` those that it uses."""
    if "messages" in parts:
        turns = read_turns(parts.pop("messages"), names["messages"], ledger)
    else:
        turns = _pair(parts, names, ledger)
    if turns[0][0] == {"role": "system", "content": ""} and parts.get("system") and turns[1:]:
        del turns[0]
    if turns[0][0]["role"] != "system" and (system := parts.pop("system", None)):
        turns.insert(0, ({"role": "system", "content": as_text(system, names["system"])}, False))
    messages = [message for message, _ in turns]
    answers = [message for message in messages if message["role"] == "assistant"]
    if not answers:
        raise BadRow("the conversation has no assistant turn, so there is nothing to learn.")
    if "reasoning" in parts and not reasoning(answers[-1]):
        thought = _joined(parts.pop("reasoning"), names["reasoning"])
        answers[-1] |= {"reasoning_content": thought} if thought.strip() else {}
    trained = [i for i, (_, learn) in enumerate(turns) if learn]
    options = parts.pop(_OPTIONS, None)
    options = None if is_blank(options) else decoded(options, dict, f'"{names[_OPTIONS]}"')
    return Conversation(messages, trained, read_tools(parts.pop("tools", None)), options or None)


def content_hash(row: Row) -> int:
    """The same for the same content in any file, format or shape. `split_by: row` rests on it."""
    content = row if isinstance(row, str) else [row.messages, row.tools]
    return xxhash.xxh3_64_intdigest(json.dumps(content, sort_keys=True, default=str).encode())


def find_columns(record: dict[str, Any], columns: dict[str, str]) -> dict[str, str]:
    """The record's own name for each part that it has."""
    mapping = tuple(columns.items())
    # A table of mixed shapes has nulls in the columns of the other shapes.
    filled = tuple(name for name, value in record.items() if value is not None)
    names = _match(filled, mapping)
    if names is None or "text" in names:
        # Half of a pair is a mistake, even beside a column of text.
        with_nulls = _match(tuple(record), mapping)
        if names is None or any(name in filled for name in (with_nulls or {}).values()):
            names = with_nulls
    if names is None:
        raise _unknown_columns(record, columns)
    return names


def rivals(record: dict[str, Any], names: dict[str, str]) -> dict[str, str]:
    """The prompts and answers that `names` leaves out, each with its usual part."""
    used = [record[name] for name in names.values()]
    return {
        name: part
        for name, value in record.items()
        if (part := _PART_BY_NAME.get(fold(name))) in ("prompt", "input", "completion")
        and value not in (None, [], *used)
        and not (isinstance(value, str) and not value.strip())
    }


def free_parts(record: dict[str, Any], used: dict[str, str], row: Conversation) -> list[str]:
    """The parts that this row could still be given, from a column that `data.columns` names."""
    prompt = record[used["prompt"]] if "prompt" in used else []
    is_text = isinstance(spelt_turns(prompt, "prompt"), str)
    free = ["tools", *["input", "history"] * is_text]
    free += ["system"] * (row.messages[0]["role"] != "system")
    return [part for part in free if part not in used or is_blank(record[used[part]])]


def _leave(
    record: dict[str, Any], used: dict[str, str], row: Row, columns: dict[str, str], ledger: Ledger
) -> None:
    left = left_over(record, used.values(), _PART_BY_NAME)
    if isinstance(row, str):
        texts, free = [row], []
        labelled = {"prompt": used["text"], "completion": ""}
        ledger.leave(left, "text", texts, columns, {"class": labelled})
    else:
        texts, free = row.texts, free_parts(record, used, row)
        free += ["reasoning"] * ("reasoning" not in used)
        ledger.leave(left, "chat", texts, columns, {part: {part: ""} for part in free})
    for name, value in left.items():
        part = _PART_BY_NAME.get(fold(name))
        # Many datasets have the whole example once more as text.
        if not part or meanings.is_copy(value, texts) or (part == "text" and _holds(value, texts)):
            continue
        ledger.warnings[name] = (
            f"To add it to the prompt, set data.columns.input to {name}."
            if "input" in free and part in ("prompt", "text")
            else f"The rows are read from {', '.join(used.values())}; see data.columns."
        )


def _holds(text: Any, texts: list[str]) -> bool:
    return all(one.strip() in str(text) for one in texts)


def _repeats_input(parts: dict[str, Any], names: dict[str, str], columns: dict[str, str]) -> bool:
    """Whether the prompt has been written from its context, and holds it already."""
    is_alpaca = fold(names["prompt"]) == "instruction" and "prompt" not in columns
    if is_alpaca or "input" in columns or is_blank(parts["input"]):
        return False
    return meanings.is_copy(parts["input"], [str(parts["prompt"])])


def _refuse_rivals(record: dict[str, Any], names: dict[str, str]) -> None:
    if len(record) == len(names):
        return
    left = {part: name for name, part in rivals(record, names).items()}
    if not (rival := left.get("prompt") or left.get("completion")):
        return
    if "text" in names:
        asked = left.get("prompt") or left.get("input") or names["text"]
        guess = {"prompt": asked, "completion": left.get("completion", names["text"])}
        other = f"\nor, to train on the text alone,\n  {columns_line(names)}"
    else:
        guess = {part: names[part] for part in ("prompt", "input", "completion") if part in names}
        if "prompt" in left:
            guess.setdefault("input", left["prompt"])
        other = ""
    raise UnknownColumns(
        f'the column "{rival}" would be left out, in favour of {", ".join(names.values())}. Say '
        f"which is which under data: in the config, for example\n  {columns_line(guess)}{other}",
        guess,
    )


def is_header(names: Iterable[str], columns: dict[str, str]) -> bool:
    return _match(tuple(names), tuple(columns.items())) is not None


@lru_cache(maxsize=256)
def _match(keys: tuple[str, ...], mapping: tuple[tuple[str, str], ...]) -> dict[str, str] | None:
    columns = dict(mapping)
    given = find(keys, dict.fromkeys(columns, ()), columns)
    # Where the user's names apply, a part that they name is not looked for under another.
    usual: Names = {**COLUMNS, **dict.fromkeys(columns if given else (), ())}
    found = find(keys, usual, columns)
    pair = _PAIRS.get(fold(found.get("prompt", "")))
    if pair and usual["prompt"] and usual["completion"]:
        found = find(keys, {**usual, "completion": (pair, *usual["completion"])}, columns)
    shapes = [
        (("messages",), ("system", "tools", "reasoning", _OPTIONS)),
        (("prompt", "completion"), ("input", "system", "history", "tools", "reasoning", _OPTIONS)),
        (("text",), ()),
    ]
    chosen = [shape for shape in shapes if given.keys() & shape[0]]
    for needed, optional in chosen or shapes:
        if all(part in found for part in needed):
            return {part: found[part] for part in needed + optional if part in found}
    return None


def _unknown_columns(record: dict[str, Any], columns: dict[str, str]) -> UnknownColumns:
    keys = list(record)
    folded = {fold(key): key for key in keys}
    for part, name in columns.items():
        if fold(name) not in folded:
            return UnknownColumns(
                f'data.columns.{part} names the column "{name}", but the columns here are '
                f"{shown(keys)}.{did_you_mean(name, keys)}"
            )
    guess = {
        part: folded[name]
        for part in ("prompt", "completion")
        for name in COLUMNS[part]
        if name in folded
    } | columns
    others = [key for key in keys if key not in guess.values() and fold(key) != "id"]
    if guess and not others:
        missing = "completion" if "prompt" in guess else "prompt"
        return UnknownColumns(f"the row has no {missing}: its columns are {shown(keys)}.")
    if not guess and (
        turns := [key for key in keys if "assistant" in speakers(listed(record[key]))]
    ):
        guess = {"messages": turns[0]}
    elif len(others) == 1 and not guess:
        guess = {"text": others[0]}
    else:
        for part in ("prompt", "completion"):
            alike = [key for key in others if _ALIKE[part].search(fold(key))]
            if alike and part not in guess:
                others.remove(guess.setdefault(part, alike[0]))
        # The order of the columns is a hint only where there are no others.
        spare = iter(others * (len(others) + len(guess.keys() & _ALIKE.keys()) <= 2))
        guess = {part: guess.get(part) or next(spare, "NAME") for part in ("prompt", "completion")}
    return UnknownColumns(
        f"the columns {shown(keys)} are of no known shape. Say which is which under data: in the "
        f"config, for example\n  {columns_line(guess)}",
        guess,
    )


def _pair(parts: dict[str, Any], names: dict[str, str], ledger: Ledger) -> list[Turn]:
    prompt = spelt_turns(parts["prompt"], names["prompt"])
    answer = spelt_turns(written := parts.pop("completion"), names["completion"])
    if isinstance(prompt, list):
        del parts["prompt"]
        turns = [(message, False) for message, _ in read_turns(prompt, names["prompt"], ledger)]
    elif speakers(answer)[:1] == ["assistant"]:
        turns = _exchange(parts, names, "")[:-1]
    else:  # An answer that opens with another speaker is a dialogue that the prompt asked for.
        return _exchange(parts, names, written)
    if not isinstance(answer, list):
        answer = [{"role": "assistant", "content": answer}]
    return turns + read_turns(answer, names["completion"], ledger)


def _exchange(parts: dict[str, Any], names: dict[str, str], last: Any) -> list[Turn]:
    history = decoded(parts.pop("history", None) or [], list, '"history"')
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadRow('"history" must be a list of [question, answer] pairs.')
    turns: list[Turn] = []
    for prompt, completion in [*history, (parts.pop("prompt"), last)]:
        answer = as_text(completion, names["completion"])
        turns.append(({"role": "user", "content": as_text(prompt, names["prompt"])}, False))
        turns.append(({"role": "assistant", "content": answer}, bool(answer.strip())))
    # The input stays apart because the Alpaca prompt gives it a heading of its own.
    if "input" in parts and (text := _joined(parts.pop("input"), names["input"])).strip():
        turns[-2][0]["input"] = text
    return turns


def _joined(value: Any, name: str) -> str:
    """Several passages, or steps of reasoning, follow each other as paragraphs."""
    items = value if isinstance(value, list) else [value]
    try:
        return "\n\n".join(as_text(item, name) for item in items if item not in (None, {}))
    except BadRow as error:
        raise BadRow(f"{error} To train without it, list it in data.ignore_columns.") from None
