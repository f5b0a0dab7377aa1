"""Turns a record with a chosen and a rejected answer, in any usual shape, into conversations."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from launcher.config.data import COLUMNS
from launcher.data import columns as find_columns
from launcher.data import shapes
from launcher.data.cells import BadRow, UnknownColumns, as_text, fold, listed
from launcher.data.shapes import Conversation

_SIDES = ("chosen", "rejected")
_NAMES = {
    "chosen": ("chosen", "preferred_output", "chosen_response"),
    "rejected": ("rejected", "non_preferred_output", "rejected_response"),
    "prompt": (*COLUMNS["messages"], *COLUMNS["prompt"], "input"),
    **{part: COLUMNS[part] for part in ("input", "system", "history", "tools")},
}
_SPEAKER = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")


class Preference(NamedTuple):
    """The conversations are alike up to their answers, which alone are trained."""

    chosen: Conversation
    rejected: Conversation

    @property
    def has_empty_prompt(self) -> bool:
        return self.chosen.has_empty_prompt


def parse(record: Any, columns: dict[str, str]) -> Preference:
    columns = _as_prompt(columns)
    names = find_columns.require(record, _NAMES, columns, _SIDES)
    if not columns and fold(names.get("prompt", "")) in COLUMNS["prompt"]:
        _refuse_second_prompt(record, names)
    parts = {part: record[name] for part, name in names.items()}
    if isinstance(prompt := parts.get("prompt"), dict) and "messages" in prompt:  # OpenAI's
        parts |= {"prompt": prompt["messages"], "tools": prompt.get("tools")}
    sides = []
    for side in _SIDES:
        try:
            sides.append(_conversation(parts, parts[side], names.get("prompt", "prompt")))
        except UnknownColumns:
            raise
        except BadRow as error:
            raise BadRow(f'with "{names[side]}": {error}') from None
    chosen, rejected = sides
    pairs = zip(chosen.messages[:-1], rejected.messages[:-1], strict=False)
    shortest = min(len(chosen.messages), len(rejected.messages)) - 1
    shared = next((n for n, (one, other) in enumerate(pairs) if one != other), shortest)
    if not shared or any(side.messages[shared]["role"] != "assistant" for side in sides):
        raise BadRow(
            f'"{names["chosen"]}" and "{names["rejected"]}" must answer the same prompt, but '
            + (f"they differ in turn {shared + 1}." if shortest else "the row has none.")
        )
    return Preference(*(s._replace(trained=[n for n in s.trained if n >= shared]) for s in sides))


def content_hash(row: Preference) -> int:
    """Of the prompt, so that a split never has the same one on both sides."""
    prompt = row.chosen.messages[: next(iter(row.chosen.trained), -1)]
    return shapes.content_hash(row.chosen._replace(messages=prompt))


def is_header(names: Iterable[str], columns: dict[str, str]) -> bool:
    return find_columns.find(names, _NAMES, _as_prompt(columns)).keys() >= set(_SIDES)


def _refuse_second_prompt(record: dict[str, Any], names: dict[str, str]) -> None:
    for name, part in shapes.unused(record, names).items():
        if part == "prompt":
            line = shapes.columns_line(
                {"prompt": names["prompt"], "input": names.get("input", name)}
            )
            raise UnknownColumns(
                f'the column "{name}" would be left out, in favour of {names["prompt"]}. Say '
                f"which is which under data: in the config, for example\n  {line}"
            )


def _as_prompt(columns: dict[str, str]) -> dict[str, str]:
    return {"prompt" if part == "messages" else part: name for part, name in columns.items()}


def _conversation(parts: dict[str, Any], answer: Any, prompt_name: str) -> Conversation:
    prompt, answer = _messages(parts.get("prompt")), _messages(answer)
    others: dict[str, Any] = {part: parts[part] for part in ("system", "tools") if part in parts}
    if prompt is None and isinstance(answer, str):
        answer = _transcript(answer)
    if isinstance(answer, list):
        whole = shapes.parse({"messages": answer, **others}, {})
        assert isinstance(whole, Conversation)
        # UltraFeedback repeats the prompt in both conversations.
        opening = next(m["role"] for m in whole.messages if m["role"] != "system")
        if prompt is None or opening == "user":
            return whole
        if not isinstance(prompt, list):
            prompt = [{"role": "user", "content": as_text(prompt, prompt_name)}]
    if not isinstance(prompt, list):
        others |= {part: parts[part] for part in ("input", "history") if part in parts}
        prompt, answer = as_text(prompt, prompt_name), as_text(answer, "the answer")
    row = shapes.parse({"instruction": prompt, "output": answer, **others}, {})
    assert isinstance(row, Conversation)
    return row


def _messages(value: Any) -> Any:
    """Turns as a list, and anything else as it is."""
    if isinstance(value, dict):
        return [value]
    items = listed(value)
    # An answer may itself be JSON, such as a list of tool calls.
    is_turns = items and isinstance(items, list) and all(map(_is_turn, items))
    return items if is_turns else value


def _is_turn(item: Any) -> bool:
    return isinstance(item, dict) and bool({"role", "from"} & item.keys())


def _transcript(text: str) -> list[dict[str, str]]:
    """Anthropic's HH-RLHF has each conversation as one text."""
    before, *turns = _SPEAKER.split(text)
    if before.strip() or not turns:
        raise UnknownColumns(
            'the row has no "prompt". If it has another name, set data.columns.prompt.'
        )
    return [{"role": r, "content": c} for r, c in zip(turns[::2], turns[1::2], strict=True)]
