"""Writes conversations, and reads back what is trained of them."""

import itertools

from transformers import AutoTokenizer


def chat(*contents, **row):
    """User and assistant in turn, unless a turn says otherwise."""
    roles = itertools.cycle(["user", "assistant"])
    turns = [c if isinstance(c, dict) else {"content": c} for c in contents]
    return {"messages": [{"role": next(roles)} | turn for turn in turns], **row}


def calls(name, arguments):
    function = {"name": name, "arguments": arguments}
    return {"tool_calls": [{"id": "call_1", "type": "function", "function": function}]}


def trained_text(prepared, i=0):
    tokenizer = AutoTokenizer.from_pretrained(prepared.tokenizer_folder)
    runs = itertools.groupby(zip(*prepared.train[i], strict=True), lambda pair: pair[1])
    return [tokenizer.decode([token for token, _ in run]) for trained, run in runs if trained]


def whole_text(prepared, i=0):
    return AutoTokenizer.from_pretrained(prepared.tokenizer_folder).decode(prepared.train[i][0])


TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Ask the sky"}}]
RESULT = {"role": "tool", "content": "weather: rain", "tool_call_id": "call_1"}
