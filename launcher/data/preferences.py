"""Turns a record with a chosen and a rejected answer, in any usual shape, into conversations."""

import re
from collections.abc import Collection
from typing import Any, NamedTuple

from launcher.config.data import COLUMNS
from launcher.data import columns as find_columns
from launcher.data import meanings, shapes
from launcher.data.cells import (
    BadRow,
    UnknownColumns,
    as_object,
    as_text,
    fold,
    is_blank,
    listed,
    number,
)
from launcher.data.ledger import Ledger, left_over
from launcher.data.shapes import Conversation
from launcher.data.turns import speakers

_SIDES = ("chosen", "rejected")
_NAMES = {
    "chosen": ("chosen", "preferred_output", "chosen_response"),
    "rejected": ("rejected", "non_preferred_output", "rejected_response", "rejected_messages"),
    "prompt": (*COLUMNS["messages"], *COLUMNS["prompt"], "input"),
    **{part: COLUMNS[part] for part in ("input", "system", "history", "tools")},
    "chat_template_kwargs": COLUMNS["chat_template_kwargs"],
}
_KNOWN = {name for names in _NAMES.values() for name in names}
_SPEAKER = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")


class Preference(NamedTuple):
    """The conversations are alike up to their answers, which alone are trained."""

    chosen: Conversation
    rejected: Conversation

    @property
    def has_empty_prompt(self) -> bool:
        return self.chosen.has_empty_prompt


def parse(value: Any, columns: dict[str, str], ledger: Ledger | None = None) -> Preference:
    ledger = ledger or Ledger()
    record, named = ledger.open(value, columns), _as_prompt(columns)
    filled = [name for name, cell in record.items() if cell is not None]
    names = find_columns.require(record, _usual(filled), named, _SIDES)
    if not columns and fold(names.get("prompt", "")) in COLUMNS["prompt"]:
        _refuse_second_prompt(record, names)
    parts = {part: record[name] for part, name in names.items()}
    if isinstance(request := parts.get("prompt"), dict) and "messages" in request:  # OpenAI's
        column = names["prompt"]
        record = {name: cell for name, cell in record.items() if name != column}
        record |= ledger.open({f"{column}.{key}": cell for key, cell in request.items()}, {})
        inner = {"prompt": f"{column}.messages", "tools": f"{column}.tools"}
        names |= {part: name for part, name in inner.items() if name in record}
        parts = {part: record.get(name) for part, name in names.items()}
    answers = _answers(parts)
    sides, used = [], {side: names[side] for side in _SIDES}
    for side in _SIDES:
        own = dict(parts)
        try:
            sides.append(_conversation(own, answers[side], names, side, ledger))
        except UnknownColumns:
            raise
        except BadRow as error:
            raise BadRow(f'with "{names[side]}": {error}') from None
        used |= {part: name for part, name in names.items() if part not in own}
    chosen, rejected = sides
    if len(used) < len(record):
        _leave(record, used, Preference(chosen, rejected), columns, ledger)
    pairs = zip(chosen.messages[:-1], rejected.messages[:-1], strict=False)
    shortest = min(len(chosen.messages), len(rejected.messages)) - 1
    shared = next((n for n, (one, other) in enumerate(pairs) if one != other), shortest)
    if not shared or any(side.messages[shared]["role"] != "assistant" for side in sides):
        raise BadRow(
            f'"{names["chosen"]}" and "{names["rejected"]}" must answer the same prompt, but '
            + (f"they differ in turn {shared + 1}." if shortest else "the row has none.")
        )
    return Preference(*(s._replace(trained=[n for n in s.trained if n >= shared]) for s in sides))


def margin(ignored: Collection[str], value: Any) -> tuple[dict[str, Any], float | None]:
    """The record without its margin, and that."""
    record = as_object(value)
    name = next((name for name in record if fold(name) == "margin"), None)
    if name is None or "margin" in map(fold, ignored):
        return record, None
    if (amount := number(record[name])) is None and not is_blank(record[name]):
        raise BadRow(f'"{name}" must be a number.')
    return {key: cell for key, cell in record.items() if key != name}, amount


def content_hash(row: Preference) -> int:
    """Of the prompt, so that the same one is never in both splits."""
    prompt = row.chosen.messages[: next(iter(row.chosen.trained), -1)]
    return shapes.content_hash(row.chosen._replace(messages=prompt))


def is_header(names: Collection[str], columns: dict[str, str]) -> bool:
    return find_columns.find(names, _usual(names), _as_prompt(columns)).keys() >= set(_SIDES)


def _usual(columns: Collection[str]) -> find_columns.Names:
    """ms-swift names only the rejected answer. The chosen one stands where SFT has its answer."""
    folded = set(map(fold, columns))
    if folded.isdisjoint(_NAMES["chosen"]) and folded & {"rejected_response", "rejected_messages"}:
        chosen = ("chosen", *COLUMNS["completion"], *COLUMNS["messages"])
        return _NAMES | {"chosen": chosen, "prompt": (*_NAMES["prompt"], "query")}
    return _NAMES


def _leave(
    record: dict[str, Any],
    used: dict[str, str],
    row: Preference,
    columns: dict[str, str],
    ledger: Ledger,
) -> None:
    left, texts = left_over(record, used.values(), _KNOWN), row.chosen.texts + row.rejected.texts
    free = shapes.free_parts(record, used, row.chosen)
    ledger.leave(left, "preference", texts, columns, {part: {part: ""} for part in free})
    for name, value in left.items():
        if fold(name) in _KNOWN and not meanings.is_copy(listed(value), texts):
            ledger.warnings[name] = (
                f"The rows are read from {', '.join(used.values())}; see data.columns."
            )


def _refuse_second_prompt(record: dict[str, Any], names: dict[str, str]) -> None:
    for name, part in shapes.rivals(record, names).items():
        if part == "prompt":
            guess = {"prompt": names["prompt"], "input": names.get("input", name)}
            line = find_columns.columns_line(guess)
            raise UnknownColumns(
                f'the column "{name}" would be left out, in favour of {names["prompt"]}. Say '
                f"which is which under data: in the config, for example\n  {line}",
                guess,
            )


def _as_prompt(columns: dict[str, str]) -> dict[str, str]:
    return {"prompt" if part == "messages" else part: name for part, name in columns.items()}


def _answers(parts: dict[str, Any]) -> dict[str, Any]:
    """Takes both sides out of `parts`, and leaves a prompt there that holds neither."""
    answers = {side: _messages(parts.pop(side)) for side in _SIDES}
    prompt, chosen, rejected = _messages(parts.get("prompt")), *answers.values()
    if isinstance(prompt, list):
        # The conversation for SFT, which ends in one of the answers, may stand beside them.
        is_answered = len(prompt) > 1 and _opening(prompt[-1:]) == "assistant"
        is_whole = is_answered and _said(prompt) in (_said(chosen), _said(rejected))
        parts["prompt"] = prompt[:-1] if is_whole else prompt
    elif prompt is None and _opening(chosen) == "user" and _opening(rejected) != "user":
        own = (
            rejected if isinstance(rejected, list) else [{"role": "assistant", "content": rejected}]
        )
        answers["rejected"] = chosen[:-1] + own
    return answers


def _opening(turns: Any) -> str | None:
    """Who speaks first, after any system turn."""
    roles = speakers([turn | {"content": ""} for turn in turns]) if _are_turns(turns) else []
    return next((role for role in roles if role != "system"), None)


def _said(answer: Any) -> Any:
    last = answer[-1] if isinstance(answer, list) and answer else answer
    return last.get("content", last.get("value")) if isinstance(last, dict) else last


def _conversation(
    parts: dict[str, Any], answer: Any, names: dict[str, str], side: str, ledger: Ledger
) -> Conversation:
    """Takes out of `parts` those that it uses."""
    names = names | {"messages": names[side], "completion": names[side]}
    if "prompt" not in parts and isinstance(answer, str):
        answer = _transcript(answer)
    # UltraFeedback repeats the prompt in both conversations.
    is_whole = "prompt" not in parts or (_are_turns(answer) and _opening(answer) != "assistant")
    if not isinstance(answer, list) and not is_whole:
        answer = as_text(answer, "the answer")
    parts["messages" if is_whole else "completion"] = answer
    return shapes.conversation(parts, names, ledger)


def _messages(value: Any) -> Any:
    """Turns as a list, and anything else as it is."""
    if isinstance(value, dict):
        return [value]
    items = listed(value)
    # An answer may itself be JSON, such as a list of tool calls.
    return items if _are_turns(items) else value


def _are_turns(items: Any) -> bool:
    return (
        isinstance(items, list)
        and bool(items)
        and all(
            isinstance(item, dict) and {"role", "from"} & {fold(str(k)) for k in item}
            for item in items
        )
    )


def _transcript(text: str) -> list[dict[str, str]]:
    """Anthropic's HH-RLHF has each conversation as one text."""
    before, *turns = _SPEAKER.split(text)
    if before.strip() or not turns:
        raise UnknownColumns(
            'the row has no "prompt". If it has another name, set data.columns.prompt.'
        )
    return [{"role": r, "content": c} for r, c in zip(turns[::2], turns[1::2], strict=True)]
