"""Small conversations, by whose renderings a template's ways are learnt."""

import re
from collections.abc import Callable
from itertools import takewhile

from launcher.data.turns import Message

QUESTION: Message = {"role": "user", "content": "QuestionMark"}
ANSWER: Message = {"role": "assistant", "content": "AnswerMark"}
SYSTEM: Message = {"role": "system", "content": "SystemMark"}
LATE_SYSTEM: Message = {"role": "system", "content": "LateMark"}
NEXT: Message = {"role": "user", "content": "NextMark"}
LAST: Message = {"role": "assistant", "content": "LastMark"}
RESULT: Message = {"role": "tool", "content": "ResultMark"}

_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}}
_TOOL = {"name": "call_mark", "description": "ToolMark", "parameters": _PARAMETERS}
TOOLS = [{"type": "function", "function": _TOOL}]

Probe = Callable[..., str]
"""Renders messages, with `tools` and `prompt` if given. Gives nothing if the template raises."""


def call(*values: str) -> Message:
    """A turn with one call for each of these arguments."""
    functions = [{"name": "call_mark", "arguments": {"x": value}} for value in values]
    calls = [{"type": "function", "function": function} for function in functions]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def between(text: str, after: str, before: str = "") -> str:
    """What follows one mark, up to another. Nothing if either is missing."""
    rest = text.rpartition(after)[2] if after in text else ""
    return rest[: max(rest.find(before), 0)] if before else rest


def shared(one: str, *others: str) -> str:
    """What the texts all begin with, without half a tag: `<think>` and `</think>` share nothing."""
    pieces = zip(*(re.findall(r"(?s)<[^<>\s]+>|.", text) for text in (one, *others)), strict=False)
    return "".join(alike[0] for alike in takewhile(lambda alike: len(set(alike)) == 1, pieces))
