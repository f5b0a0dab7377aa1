"""Turns a record of any known shape into a conversation in OpenAI's form, or into plain text."""

import ast
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import xxhash

from launcher.config.data import COLUMNS
from launcher.data.formats import Unreadable
from launcher.errors import did_you_mean

Message = dict[str, Any]

_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "function_call"),
    "tool": ("tool", "observation", "function", "function_response", "ipython"),
}
_ROLE_BY_NAME = {name: role for role, names in _ROLES.items() for name in names}
_PAIRS = {"instruction": "output", "prompt": "completion", "question": "answer"}
_PART_BY_NAME = {name: part for part, names in COLUMNS.items() for name in names}
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_KEPT_KEYS = ("name", "tool_call_id", *_REASONING_KEYS)
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_CALL_KEYS = ("name", "function", "type", "id", "call_id", "tool_call_id", "index", "status")
_SPEAKER = re.compile(r"""["'](?:role|from)["']\s*:\s*["'](\w+)["']""", re.IGNORECASE)
_KINDS = {dict: "an object", list: "a list", str: "text", type(None): "null"}


class BadRow(Exception):
    """What is wrong with a row. The caller knows where it is."""


class UnknownColumns(BadRow):
    """Likely to be the same for every row of the file."""


class Conversation(NamedTuple):
    messages: list[Message]
    trained: list[int]
    """The places in `messages` of the turns to learn."""
    tools: list[dict[str, Any]]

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
    if isinstance(record, Unreadable):
        raise BadRow(record.reason)
    if not isinstance(record, dict):
        raise BadRow(f"a row must be an object with named columns, but this is {_kind(record)}.")
    names = find_columns(record, columns)
    if not (columns or "messages" in names):
        _refuse_rivals(record, names)
    parts = {part: record[name] for part, name in names.items()}
    if "text" in parts:
        return as_text(parts["text"], names["text"])
    turns = (
        _turns(parts["messages"], names["messages"]) if "messages" in parts else _pair(parts, names)
    )
    if parts.get("system") and turns[0][0]["role"] != "system":
        system = {"role": "system", "content": as_text(parts["system"], names["system"])}
        turns.insert(0, (system, False))
    messages = [message for message, _ in turns]
    if not any(message["role"] == "assistant" for message in messages):
        raise BadRow("the conversation has no assistant turn, so there is nothing to learn.")
    trained = [i for i, (_, learn) in enumerate(turns) if learn]
    return Conversation(messages, trained, _tools(parts.get("tools")))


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


def reasoning(message: Message) -> list[str]:
    """What the turn thinks before it answers, under a key of its own or in a think block."""
    before, closed, _ = message["content"].partition("</think>")
    block = before.rpartition("<think>")[2] if closed else ""
    thoughts = [block, *(message.get(key, "") for key in _REASONING_KEYS)]
    return [thought.strip() for thought in thoughts if thought.strip()]


def is_header(names: Iterable[str], columns: dict[str, str]) -> bool:
    return _match(tuple(names), tuple(columns.items())) is not None


def fold(name: str) -> str:
    return name.strip().lower()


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
    shown = ", ".join(json.dumps(key[:40], ensure_ascii=False) for key in keys[:20]) or "none"
    folded = {fold(key): key for key in keys}
    for part, name in columns.items():
        if fold(name) not in folded:
            return (
                f'data.columns.{part} names the column "{name}", but the columns here are '
                f"{shown}.{did_you_mean(name, keys)}"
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
        return f"the row has no {missing}: its columns are {shown}."
    if len(others) == 1 and not guess:
        guess = {"text": others[0]}
    else:
        spare = iter(others)
        guess = {part: guess.get(part) or next(spare, "NAME") for part in ("prompt", "completion")}
    return (
        f"the columns {shown} are of no known shape. Say which is which under data: in the "
        f"config, for example\n  {columns_line(guess)}"
    )


def _kind(value: Any) -> str:
    return _KINDS.get(type(value), repr(value)[:40])


def as_text(value: Any, name: str) -> str:
    if isinstance(value, int | float):
        return json.dumps(value)
    if not isinstance(value, str):
        raise BadRow(f'"{name}" must be text, but is {_kind(value)}.')
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise BadRow(f'"{name}" holds half of a character ({value[error.start]!a}).') from None
    return value


def _decoded(value: Any, kind: type, name: str) -> Any:
    """A list or object, which tables and OpenAI's tool calls hold as JSON text."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise BadRow(
                f"{name} must be {_KINDS[kind]}, but is not valid JSON: {error}."
            ) from None
    if not isinstance(value, kind):
        raise BadRow(f"{name} must be {_KINDS[kind]}, but is {_kind(value)}.")
    return value


def listed(value: Any) -> Any:
    """The list that a table's cell spells out, as JSON or as pandas writes it; else the value."""
    if isinstance(value, str) and value.strip()[:1] + value.strip()[-1:] == "[]":
        for read in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                if isinstance(items := read(value.strip()), list):
                    return items
    return value


def _spelt_turns(value: Any, name: str) -> Any:
    """The turns that a table's cell spells out; else the value."""
    text = value.strip() if isinstance(value, str) else ""
    if text[:1] + text[-1:] == "{}":
        text = f"[{text}]"
    speaker = re.fullmatch(r"\[\s*\{.*\}\s*\]", text, re.DOTALL) and _SPEAKER.search(text)
    if not (speaker and fold(speaker[1]) in _ROLE_BY_NAME):
        return value
    if isinstance(items := listed(text), list):
        return items if _speakers(items) else value
    if value.lstrip().startswith("["):
        _decoded(value, list, f'"{name}"')
    return value


def _speakers(items: Any) -> list[str | None]:
    """The role of each turn, or nothing if these are not turns."""
    if not (isinstance(items, list) and all(isinstance(item, dict) for item in items)):
        return []
    turns = [{fold(str(key)): value for key, value in item.items()} for item in items]
    said = {"content", "value", "tool_calls", "function_call"}
    if not all(turn.keys() & said and turn.keys() & {"role", "from"} for turn in turns):
        return []
    return [_ROLE_BY_NAME.get(fold(str(turn.get("role") or turn.get("from")))) for turn in turns]


def _pair(parts: dict[str, Any], names: dict[str, str]) -> list[tuple[Message, bool]]:
    prompt, answer = (_spelt_turns(parts[part], names[part]) for part in ("prompt", "completion"))
    if isinstance(prompt, list):
        turns = [(message, False) for message, _ in _turns(prompt, names["prompt"])]
    elif _speakers(answer)[:1] == ["assistant"]:
        turns = _exchange(parts | {"completion": ""}, names)[:-1]
    else:  # An answer that opens with another speaker is a dialogue that the prompt asked for.
        return _exchange(parts, names)
    if not isinstance(answer, list):
        answer = [{"role": "assistant", "content": answer}]
    return turns + _turns(answer, names["completion"])


def _exchange(parts: dict[str, Any], names: dict[str, str]) -> list[tuple[Message, bool]]:
    history = _decoded(parts.get("history") or [], list, '"history"')
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadRow('"history" must be a list of [question, answer] pairs.')
    turns: list[tuple[Message, bool]] = []
    for prompt, completion in [*history, (parts["prompt"], parts["completion"])]:
        answer = as_text(completion, names["completion"])
        turns.append(({"role": "user", "content": as_text(prompt, names["prompt"])}, False))
        turns.append(({"role": "assistant", "content": answer}, bool(answer.strip())))
    # The input stays apart because the Alpaca prompt gives it a heading of its own.
    if parts.get("input") is not None and (text := as_text(parts["input"], names["input"])).strip():
        turns[-2][0]["input"] = text
    return turns


def _turns(value: Any, name: str) -> list[tuple[Message, bool]]:
    turns = []
    for number, turn in enumerate(_decoded(value, list, f'"{name}"'), 1):
        try:
            turns.append(_turn(_decoded(turn, dict, "it")))
        except BadRow as error:
            raise BadRow(f"turn {number}: {error}") from None
    if not turns:
        raise BadRow(f'"{name}" is empty.')
    return turns


def _turn(written: dict[str, Any]) -> tuple[Message, bool]:
    turn = {fold(str(key)): value for key, value in written.items() if value is not None}
    speaker = turn.get("role", turn.get("from"))
    if not isinstance(speaker, str):
        raise BadRow(f'it has no "role". Its keys are {", ".join(written) or "none"}.')
    role = _ROLE_BY_NAME.get(fold(speaker))
    if role is None:
        hint = did_you_mean(speaker, _ROLE_BY_NAME) or f" The roles are {', '.join(_ROLES)}."
        raise BadRow(f'role "{speaker[:40]}" is unknown.{hint}')
    content = turn.get("content", turn.get("value"))
    calls = turn.get("tool_calls") or turn.get("function_call")
    if fold(speaker) == "function_call":
        content, calls = None, content
    if content is None and not calls:
        raise BadRow(f'it has no "content". Its keys with a value are {", ".join(turn)}.')
    message: Message = {"role": role, "content": _content(content, role)}
    if calls:
        if role != "assistant":
            raise BadRow(f"only the assistant can call tools, but the role is {role}.")
        message["tool_calls"] = [_call(call) for call in _one_or_many(calls, "the tool call")]
    message |= {key: as_text(turn[key], key) for key in _KEPT_KEYS if key in turn}
    weight = turn.get("weight", 1)
    if weight not in (0, 1):
        raise BadRow(f'"weight" must be 0 or 1, but is {json.dumps(weight)[:40]}.')
    return message, role == "assistant" and bool(weight and (calls or message["content"].strip()))


def _content(content: Any, role: str) -> str:
    if content is None:
        return ""
    if isinstance(content, list) and all(
        isinstance(part, str) or (isinstance(part, dict) and "type" in part) for part in content
    ):
        parts = [{"type": "text", "text": p} if isinstance(p, str) else p for p in content]
        other = [p["type"] for p in parts if p["type"] not in ("text", "input_text", "output_text")]
        if not other:
            return "".join(as_text(part.get("text"), "text") for part in parts)
        if role != "tool":
            raise BadRow(f'it has a part of type "{other[0]}", but only text can be trained on.')
    if role == "tool" and isinstance(content, dict | list):
        content = json.dumps(content, ensure_ascii=False, default=str)
    return as_text(content, "content")


def _one_or_many(value: Any, name: str) -> list[dict[str, Any]]:
    if isinstance(value, dict) or (isinstance(value, str) and value.lstrip().startswith("{")):
        value = [value]
    return [_decoded(item, dict, name) for item in _decoded(value, list, name)]


def _function(wrapped: dict[str, Any], name: str) -> dict[str, Any]:
    function = _decoded(wrapped.get("function", wrapped), dict, name)
    if not isinstance(function.get("name"), str):
        raise BadRow(f'{name} has no "name".')
    return function


def _call(call: dict[str, Any]) -> dict[str, Any]:
    function = _function(call, "the tool call")
    name = function["name"]
    keys = {fold(str(key)): value for key, value in (call | function).items() if value is not None}
    given = [keys[key] for key in _ARGUMENT_KEYS if key in keys]
    unknown = [
        key for key, value in keys.items() if key not in _CALL_KEYS and value not in ("", {})
    ]
    if unknown and not given:
        raise BadRow(
            f'the call to {name} has "{unknown[0][:40]}" but no "arguments". Put its arguments '
            'under that key, or write "arguments": {} if it has none.'
        )
    arguments: Any = next(filter(None, given), {})
    # Templates expect an object, and would quote OpenAI's JSON text a second time.
    arguments = _decoded(arguments, dict, f'"arguments" of the call to {name}')
    identity = {"id": call["id"]} if call.get("id") else {}
    return identity | {"type": "function", "function": {"name": name, "arguments": arguments}}


def _tools(value: Any) -> list[dict[str, Any]]:
    tools = _one_or_many(value or [], '"tools"')
    return [{"type": "function", "function": _function(tool, "a tool")} for tool in tools]
