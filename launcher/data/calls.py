"""Gives tool calls the form that a template takes."""

import json
import re
from dataclasses import dataclass, replace
from itertools import product, takewhile
from typing import Any

from launcher.data.cells import BadRow
from launcher.data.probes import ANSWER, QUESTION, RESULT, TOOLS, Probe, call
from launcher.data.reasoning import KEYS
from launcher.data.turns import Message

_WRAPPED = re.compile("<tool_response>(.*)</tool_response>", re.DOTALL)

Numbered = list[tuple[int, Message]]
"""Turns, each with the place in the row of the one that it comes from."""


@dataclass(frozen=True)
class Form:
    needs_ids: bool
    arguments_as_text: bool
    one_a_turn: bool = False

    def fit(self, messages: list[Message]) -> list[Message]:
        if self.arguments_as_text:
            messages = [
                m | {"tool_calls": list(map(_as_text, m["tool_calls"]))} if "tool_calls" in m else m
                for m in messages
            ]
        return _with_ids(messages) if self.needs_ids else messages


def learn(probe: Probe) -> Form | None:
    """Nothing, if the template does not write calls and their results."""
    forms = []
    for as_text, needs_ids in product((False, True), repeat=2):
        form = Form(needs_ids, as_text)
        messages = form.fit([QUESTION, call("FirstMark"), RESULT, ANSWER])
        text = probe(messages, TOOLS)
        if "ResultMark" in text and "FirstMark" in probe(messages[:2], TOOLS):
            # One that expects text may print an object as Python does, or quote text once more.
            forms.append(("{'x': " in text or '\\"x\\"' in text, form))
    if not forms:
        return None
    form = min(forms, key=lambda found: found[0])[1]
    both = probe(form.fit([QUESTION, call("FirstMark", "OtherMark")]), TOOLS)
    return replace(form, one_a_turn="FirstMark" not in both or "OtherMark" not in both)


def one_a_turn(turns: Numbered) -> Numbered:
    """Several calls as a turn each, followed by its result. Without results they stay together."""
    done: Numbered = []
    rest = list(turns)
    while rest:
        place, message = rest.pop(0)
        calls = message.get("tool_calls", [])
        results = list(takewhile(lambda turn: turn[1]["role"] == "tool", rest))
        if len(calls) < 2 or len(results) != len(calls):
            done.append((place, message))
            continue
        del rest[: len(results)]
        by_id = {result[1].get("tool_call_id"): result for result in results}
        if len(by_id) == len(calls) and by_id.keys() == {one.get("id") for one in calls}:
            results = [by_id[one.get("id")] for one in calls]
        for one, result in zip(calls, results, strict=True):
            done += [(place, message | {"tool_calls": [one]}), result]
            message = {key: message[key] for key in message if key not in KEYS} | {"content": ""}
    return done


def joined(turns: Numbered, trained: list[int], template_name: str) -> Numbered:
    """Where roles must alternate, a call becomes part of an assistant turn just before it."""
    done = turns[:1]
    for place, turn in turns[1:]:
        first, before = done[-1]
        if before["role"] != "assistant" or "tool_calls" not in turn:
            done.append((place, turn))
            continue
        said = before["content"] or "tool_calls" in before
        if said and (first in trained) != (place in trained):
            raise BadRow(
                f"turns {place} and {place + 1} are one turn in {template_name}, "
                "so need one weight."
            )
        both = before | turn | {"tool_calls": before.get("tool_calls", []) + turn["tool_calls"]}
        for key in both.keys() & ("content", *KEYS):
            both[key] = "\n".join(filter(None, [before.get(key), turn.get(key)]))
        done[-1] = (place, both)
    return done


def _as_text(one: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(one["function"]["arguments"], ensure_ascii=False, default=str)
    return one | {"function": one["function"] | {"arguments": arguments}}


def _with_ids(messages: list[Any]) -> list[Message]:
    """With call ids of nine characters, without which Mistral's templates reject a call."""
    numbered, count = [], 0
    waiting: list[tuple[str | None, str]] = []
    for message in messages:
        if calls := message.get("tool_calls"):
            waiting = [(c.get("id"), f"call{count + i:05}") for i, c in enumerate(calls)]
            count += len(calls)
            calls = [call | {"id": new} for call, (_, new) in zip(calls, waiting, strict=True)]
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool" and waiting:
            answered = [old for old, _ in waiting]
            wanted = message.get("tool_call_id")
            _, new = waiting.pop(answered.index(wanted) if wanted in answered else 0)
            message = message | {"tool_call_id": new}
        numbered.append(message)
    return numbered


def unwrapped(message: Message) -> Message:
    """Hermes' datasets hold a result within the tags that a template writes around it."""
    wrapped = message["role"] == "tool" and _WRAPPED.fullmatch(message["content"].strip())
    return message | {"content": wrapped[1].strip()} if wrapped else message
