"""Reads turns, tool calls and tools in any usual spelling, and gives them OpenAI's form."""

import json
import re
from typing import Any

from launcher.data.cells import BadRow, as_text, decoded, fold, is_blank, listed, truth
from launcher.data.ledger import Ledger
from launcher.errors import did_you_mean

Message = dict[str, Any]
Turn = tuple[Message, bool]
"""With whether it is to be learnt."""

_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "function_call"),
    "tool": ("tool", "observation", "function", "function_response", "ipython"),
}
_ROLE_BY_NAME = {name: role for role, names in _ROLES.items() for name in names}
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_KEPT_KEYS = ("name", "tool_call_id", *_REASONING_KEYS)
_FLAG = re.compile(
    r"weight|masked|(\w+_)?loss_?mask|loss(_?weight|_?scale)?|(has|compute|use|with)_?loss"
    r"|(do_?|should_?|is_?)?(train|training|trainable|trained|learn)(_?on)?"
)
"""The fields that say whether to learn a turn: OpenAI's, torchtune's, ms-swift's and axolotl's."""
_TEXT_PARTS = ("text", "input_text", "output_text")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_CALL_KEYS = ("name", "function", "type", "id", "call_id", "tool_call_id", "index", "status")
_SPEAKER = re.compile(r"""["'](?:role|from)["']\s*:\s*["'](\w+)["']""", re.IGNORECASE)


def read_turns(value: Any, name: str, ledger: Ledger) -> list[Turn]:
    turns = []
    for number, turn in enumerate(decoded(value, list, f'"{name}"'), 1):
        try:
            turns.append(_turn(decoded(turn, dict, "it"), name, ledger))
        except BadRow as error:
            raise type(error)(f"turn {number}: {error}") from None
    if not turns:
        raise BadRow(f'"{name}" is empty.')
    return turns


def spelt_turns(value: Any, name: str) -> Any:
    """The turns that a table's cell spells out; else the value."""
    text = value.strip() if isinstance(value, str) else ""
    if text[:1] + text[-1:] == "{}":
        text = f"[{text}]"
    speaker = re.fullmatch(r"\[\s*\{.*\}\s*\]", text, re.DOTALL) and _SPEAKER.search(text)
    if not (speaker and fold(speaker[1]) in _ROLE_BY_NAME):
        return value
    if isinstance(items := listed(text), list):
        return items if speakers(items) else value
    if value.lstrip().startswith("["):
        decoded(value, list, f'"{name}"')
    return value


def speakers(items: Any) -> list[str | None]:
    """The role of each turn, or nothing if these are not turns."""
    if not (isinstance(items, list) and all(isinstance(item, dict) for item in items)):
        return []
    turns = [{fold(str(key)): value for key, value in item.items()} for item in items]
    said = {"content", "value", "tool_calls", "function_call"}
    if not all(turn.keys() & said and turn.keys() & {"role", "from"} for turn in turns):
        return []
    return [_ROLE_BY_NAME.get(fold(str(turn.get("role") or turn.get("from")))) for turn in turns]


def read_tools(value: Any) -> list[dict[str, Any]]:
    tools = _one_or_many(value or [], '"tools"')
    return [{"type": "function", "function": _function(tool, "a tool")} for tool in tools]


def reasoning(message: Message) -> list[str]:
    """What the turn thinks before it answers, under a key of its own or in a think block."""
    before, closed, _ = message["content"].partition("</think>")
    block = before.rpartition("<think>")[2] if closed else ""
    thoughts = [block, *(message.get(key, "") for key in _REASONING_KEYS)]
    return [thought.strip() for thought in thoughts if thought.strip()]


def _turn(written: dict[str, Any], column: str, ledger: Ledger) -> Turn:
    """Each field is taken out as it is read, so that what remains is what is not used."""
    turn = {fold(str(key)): value for key, value in written.items() if value is not None}
    speaker = turn.pop("role" if "role" in turn else "from", None)
    if not isinstance(speaker, str):
        raise BadRow(f'it has no "role". Its keys are {", ".join(written) or "none"}.')
    role = _ROLE_BY_NAME.get(fold(speaker))
    if role is None:
        hint = did_you_mean(speaker, _ROLE_BY_NAME) or f" The roles are {', '.join(_ROLES)}."
        raise BadRow(f'role "{speaker[:40]}" is unknown.{hint}')
    content = turn.pop("content" if "content" in turn else "value", None)
    for field in ledger.ignored_fields(column, turn):
        del turn[field]
    calls = turn.pop("tool_calls", None) or turn.pop("function_call", None)
    if fold(speaker) == "function_call":
        content, calls = None, content
    if content is None and not calls:
        keys = ", ".join(key for key, value in written.items() if value is not None)
        raise BadRow(f'it has no "content". Its keys with a value are {keys}.')
    message: Message = {"role": role, "content": _content(content, role, column, ledger)}
    if calls:
        if role != "assistant":
            raise BadRow(f"only the assistant can call tools, but the role is {role}.")
        calls = _one_or_many(calls, "the tool call")
        message["tool_calls"] = [_call(call, f"{column}.tool_calls", ledger) for call in calls]
    learn = role == "assistant" and bool(calls or message["content"].strip())
    if turn:
        message |= {key: as_text(turn.pop(key), key) for key in _KEPT_KEYS if key in turn}
        if role != "assistant":
            ledger.unused.update(
                f"{column}.{key} of {role} turns" for key in _REASONING_KEYS if message.get(key)
            )
        flags = {key: turn.pop(key) for key in list(turn) if _FLAG.fullmatch(key)}
        for key, value in flags.items():
            wanted = _wanted(key, value)
            learn &= wanted is not False
            if wanted and role != "assistant":
                ledger.unused.add(f"{column}.{key} of {role} turns")
        ledger.leave_fields(column, turn, message["content"], learn)
    return message, learn


def _wanted(key: str, value: Any) -> bool | None:
    if is_blank(value):
        return None
    if (flag := truth(value)) is None:
        shown = json.dumps(value, default=str)[:40]
        raise BadRow(
            f'"{key}" must be 0 or 1, or false or true, but is {shown}. If it does not say whether '
            "to learn the turn, list it in data.ignore_columns."
        )
    return flag != (key == "masked")


def _content(content: Any, role: str, column: str, ledger: Ledger) -> str:
    if content is None:
        return ""
    if isinstance(content, list) and all(
        isinstance(part, str) or (isinstance(part, dict) and "type" in part) for part in content
    ):
        parts = [{"type": "text", "text": p} if isinstance(p, str) else p for p in content]
        other = [str(part["type"]) for part in parts if part["type"] not in _TEXT_PARTS]
        if not other:
            text = "".join(as_text(part.get("text"), "text") for part in parts)
            for part in parts:
                left = _others(part, ("type", "text"), f"{column}.content", ledger)
                ledger.leave_fields(f"{column}.content", left, text, role == "assistant")
            return text
        # A tool's result may be any JSON, such as a list of things that each have a type.
        if role != "tool" or (other := _media_parts(parts)):
            raise BadRow(f'it has a part of type "{other[0]}", but only text can be trained on.')
    if role == "tool" and isinstance(content, dict | list):
        content = json.dumps(content, ensure_ascii=False, default=str)
    return as_text(content, "content")


def _media_parts(parts: list[dict[str, Any]]) -> list[str]:
    media = "(input_)?(image|audio|video)(_url)?"
    return [
        part["type"]
        for part in parts
        if re.fullmatch(media, str(part["type"]))
        and (len(part) == 1 or part.keys() & {part["type"], "image_url", "source", "data"})
    ]


def _others(
    fields: dict[str, Any], read: tuple[str, ...], place: str, ledger: Ledger
) -> dict[str, Any]:
    left = {fold(str(k)): v for k, v in fields.items() if k not in read and v is not None}
    ignored = ledger.ignored_fields(place, left)
    return {key: value for key, value in left.items() if key not in ignored}


def _one_or_many(value: Any, name: str) -> list[dict[str, Any]]:
    if isinstance(value, dict) or (isinstance(value, str) and value.lstrip().startswith("{")):
        value = [value]
    return [decoded(item, dict, name) for item in decoded(value, list, name)]


def _function(wrapped: dict[str, Any], name: str) -> dict[str, Any]:
    function = decoded(wrapped.get("function", wrapped), dict, name)
    if not isinstance(function.get("name"), str):
        raise BadRow(f'{name} has no "name".')
    return function


def _call(call: dict[str, Any], place: str, ledger: Ledger) -> dict[str, Any]:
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
    read = ("name", "function", "type", "id", *_ARGUMENT_KEYS)
    ledger.leave_fields(place, _others(keys, read, place, ledger), "", True)
    arguments: Any = next(filter(None, given), {})
    # Templates expect an object, and would quote OpenAI's JSON text a second time.
    arguments = decoded(arguments, dict, f'"arguments" of the call to {name}')
    identity = {"id": call["id"]} if call.get("id") else {}
    return identity | {"type": "function", "function": {"name": name, "arguments": arguments}}
