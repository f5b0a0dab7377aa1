"""Tells a record's shape by its columns, and makes it a conversation or plain text."""

import json
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import xxhash

from launcher.config.data import COLUMNS
from launcher.data.cells import BadRow, UnknownColumns, as_object, as_text, decoded, fold, shown
from launcher.data.turns import Message, Turn, read_tools, read_turns, speakers, spelt_turns
from launcher.errors import did_you_mean

_PAIRS = {"instruction": "output", "prompt": "completion", "question": "answer"}
_PART_BY_NAME = {name: part for part, names in COLUMNS.items() for name in names}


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
    def has_empty_prompt(self) -> bool:
        return any(
            m["role"] == "user" and not (m["content"].strip() or "input" in m)
            for m in self.messages
        )


Row = Conversation | str


def parse(record: Any, columns: dict[str, str]) -> Row:
    record = as_object(record)
    names = find_columns(record, columns)
    if not (columns or "messages" in names):
        _refuse_rivals(record, names)
    parts = {part: record[name] for part, name in names.items()}
    if "text" in parts:
        return as_text(parts["text"], names["text"])
    if "messages" in parts:
        turns = read_turns(parts["messages"], names["messages"])
    else:
        turns = _pair(parts, names)
    if parts.get("system") and turns[0][0]["role"] != "system":
        system = {"role": "system", "content": as_text(parts["system"], names["system"])}
        turns.insert(0, (system, False))
    messages = [message for message, _ in turns]
    if not any(message["role"] == "assistant" for message in messages):
        raise BadRow("the conversation has no assistant turn, so there is nothing to learn.")
    trained = [i for i, (_, learn) in enumerate(turns) if learn]
    return Conversation(messages, trained, read_tools(parts.get("tools")))


def content_hash(row: Row) -> int:
    """The same for the same content in any file, format or shape. Splits rest on it for good."""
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
        raise UnknownColumns(_unknown_columns(list(record), columns))
    return names


def unused(record: dict[str, Any], names: dict[str, str]) -> dict[str, str]:
    """The columns of a known name whose content `names` leaves out, each with its usual part."""
    used = [record[name] for name in names.values()]
    left = {
        name: _PART_BY_NAME[fold(name)]
        for name, value in record.items()
        if fold(name) in _PART_BY_NAME
        and value not in (None, [], *used)
        and not (isinstance(value, str) and not value.strip())
    }
    # Many data sets have the whole example once more as text.
    answer = str(record[names["completion"]]).strip() if "completion" in names else ""
    return {n: part for n, part in left.items() if part != "text" or answer not in str(record[n])}


def _refuse_rivals(record: dict[str, Any], names: dict[str, str]) -> None:
    if len(record) == len(names):
        return
    left = {part: name for name, part in unused(record, names).items()}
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
        f"which is which under data: in the config, for example\n  {columns_line(guess)}{other}"
    )


def columns_line(names: dict[str, str]) -> str:
    """The setting, to be pasted into a config."""
    pairs = ", ".join(
        f"{part}: {key if key.isidentifier() else json.dumps(key[:40], ensure_ascii=False)}"
        for part, key in names.items()
    )
    return f"columns: {{{pairs}}}"


def is_header(names: Iterable[str], columns: dict[str, str]) -> bool:
    return _match(tuple(names), tuple(columns.items())) is not None


@lru_cache(maxsize=256)
def _match(keys: tuple[str, ...], mapping: tuple[tuple[str, str], ...]) -> dict[str, str] | None:
    by_name = {fold(key): key for key in keys} | {key: key for key in keys}
    given = {
        part: by_name.get(name) or by_name[fold(name)]
        for part, name in mapping
        if fold(name) in by_name
    }
    free = {name: key for name, key in by_name.items() if key not in given.values()}
    usual = {
        part: free[name]
        for part, names in COLUMNS.items()
        for name in reversed(names)
        if name in free and not (given and part in dict(mapping))
    }
    if "completion" in usual and (pair := _PAIRS.get(fold(usual.get("prompt", "")))) in free:
        usual["completion"] = free[pair]
    if fold(usual.get("prompt", "")) != "instruction" or "prompt" in given:
        usual.pop("input", None)
    found = usual | given
    shapes = [
        (("messages",), ("system", "tools")),
        (("prompt", "completion"), ("input", "system", "history", "tools")),
        (("text",), ()),
    ]
    chosen = [shape for shape in shapes if given.keys() & shape[0]]
    for needed, optional in chosen or shapes:
        if all(part in found for part in needed):
            return {part: found[part] for part in needed + optional if part in found}
    return None


def _unknown_columns(keys: list[str], columns: dict[str, str]) -> str:
    folded = {fold(key): key for key in keys}
    for part, name in columns.items():
        if fold(name) not in folded:
            return (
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
        return f"the row has no {missing}: its columns are {shown(keys)}."
    if len(others) == 1 and not guess:
        guess = {"text": others[0]}
    else:
        spare = iter(others)
        guess = {part: guess.get(part) or next(spare, "NAME") for part in ("prompt", "completion")}
    return (
        f"the columns {shown(keys)} are of no known shape. Say which is which under data: in the "
        f"config, for example\n  {columns_line(guess)}"
    )


def _pair(parts: dict[str, Any], names: dict[str, str]) -> list[Turn]:
    prompt, answer = (spelt_turns(parts[part], names[part]) for part in ("prompt", "completion"))
    if isinstance(prompt, list):
        turns = [(message, False) for message, _ in read_turns(prompt, names["prompt"])]
    elif speakers(answer)[:1] == ["assistant"]:
        turns = _exchange(parts | {"completion": ""}, names)[:-1]
    else:  # An answer that opens with another speaker is a dialogue that the prompt asked for.
        return _exchange(parts, names)
    if not isinstance(answer, list):
        answer = [{"role": "assistant", "content": answer}]
    return turns + read_turns(answer, names["completion"])


def _exchange(parts: dict[str, Any], names: dict[str, str]) -> list[Turn]:
    history = decoded(parts.get("history") or [], list, '"history"')
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadRow('"history" must be a list of [question, answer] pairs.')
    turns: list[Turn] = []
    for prompt, completion in [*history, (parts["prompt"], parts["completion"])]:
        answer = as_text(completion, names["completion"])
        turns.append(({"role": "user", "content": as_text(prompt, names["prompt"])}, False))
        turns.append(({"role": "assistant", "content": answer}, bool(answer.strip())))
    # The input stays apart because the Alpaca prompt gives it a heading of its own.
    if parts.get("input") is not None and (text := as_text(parts["input"], names["input"])).strip():
        turns[-2][0]["input"] = text
    return turns
