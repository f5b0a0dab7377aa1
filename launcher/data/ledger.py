"""Accounts for what a task's shapes leave out of a row: it is named, and refused if it matters."""

import json
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from launcher.data import meanings
from launcher.data.cells import UnknownColumns, as_object, fold, is_blank
from launcher.data.columns import columns_line, spelt
from launcher.data.meanings import Kind

_LISTED = 50
_OBJECTIONS = {
    "media": "holds an image, a sound or a video, but only text can be trained on.",
    "weight": "gives the row a weight, but all rows of a source count alike. Remove rows of "
    "weight 0, and put the others in sources of their own, each with its weight.",
    "class": "labels the text, but the text alone would be trained on. For a classifier, set "
    "task.type: classification.",
    "verdict": "speaks against learning this row as it stands. Remove such rows.",
    "relevance": "does not say 1 or true, but every pair is trained as a match. Keep only the "
    "matching pairs, or give the others as negatives.",
    "reasoning": "holds reasoning, which would not be trained. It belongs in the assistant's turn, "
    "as reasoning_content.",
    "input": "holds a context, which the model would not see. It belongs in the prompt.",
    "system": "holds a system prompt, which the model would not see.",
    "history": "holds earlier turns, which the model would not see.",
    "tools": "holds tools or calls, which the model would not see. Tools belong in the row's "
    '"tools", and calls in the assistant\'s "tool_calls".',
    "instruction": "holds an instruction, which the model would not see.",
    "mask": 'says what to train in a way that is not read. Give whole turns a "weight" of 0 or 1.',
}
_OF_TURNS = {
    "weight": 'gives the turn a weight. Use "weight", with 0 or 1.',
    "verdict": 'speaks against learning this turn. Give it a "weight" of 0, and remove the field.',
}


class Ledger:
    """Of any number of rows. A turn's field goes by its column's name too: `messages.id`."""

    def __init__(self, ignore: Iterable[str] = ()) -> None:
        self._ignore = list(ignore)
        self._ignored = set(map(fold, self._ignore))
        self._in_turns = self._ignored
        self.unused: set[str] = set()
        self.warnings: dict[str, str] = {}
        """Of the unused columns, those that look as if meant for training, each with advice."""

    def open(self, value: Any, columns: Mapping[str, str]) -> dict[str, Any]:
        """The row without the columns to ignore. One that its source names is needed there."""
        record = as_object(value)
        if not self._ignored:
            return record
        # Ignoring a row's "weight" must not train its turns of weight 0.
        self._in_turns = self._ignored - set(map(fold, record))
        ignored = self._ignored - set(map(fold, columns.values()))
        self.unused.update(name for name in record if fold(name) in ignored)
        return {name: cell for name, cell in record.items() if fold(name) not in ignored}

    def ignored_fields(self, column: str, fields: Iterable[str]) -> set[str]:
        if not self._ignored:
            return set()
        found = {f for f in fields if f in self._in_turns or f"{fold(column)}.{f}" in self._ignored}
        self.unused.update(f"{column}.{field}" for field in found)
        return found

    def leave_fields(self, column: str, fields: dict[str, Any], text: str, trained: bool) -> None:
        for field, value in fields.items():
            self.unused.add(name := f"{column}.{field}")
            meaning = meanings.of(field, value, "turn", [text])
            if meaning and (trained or meaning not in ("verdict", "weight", "reasoning")):
                objection = _OF_TURNS.get(meaning) or _OBJECTIONS[meaning]
                raise self._objection(f'its "{field}" {objection}', [name])

    def leave(
        self,
        left: dict[str, Any],
        kind: Kind,
        texts: list[str],
        columns: Mapping[str, str],
        free: Mapping[str, Mapping[str, str]],
        negatives: bool = False,
    ) -> None:
        """`free` has, by meaning, the `data.columns` that would put a column to use as `{}`."""
        self.unused.update(left)
        parts = {fold(name): part for part, name in columns.items()}
        found = {
            name: meaning
            for name, value in left.items()
            if (meaning := meanings.of(parts.get(fold(name), name), value, kind, texts, negatives))
        }
        said, uses = [], dict[str, str]()
        if options := meanings.options(left, texts) * (kind != "retrieval"):
            said.append(
                f"the columns {', '.join(options)} hold the question's options, which the model "
                "would not see. They belong in the prompt."
            )
        for name, meaning in found.items():
            said.append(f'the column "{name}" {_OBJECTIONS[meaning]}')
            if meaning in free and fold(name) not in parts and _fits(meaning, left[name]):
                setting = {part: own or name for part, own in free[meaning].items()}
                kept = {} if meaning == "class" else columns
                uses |= {**kept, **setting}
                said[-1] += (
                    f" To {'generate the label' if meaning == 'class' else 'use it'}, set under "
                    f"data: in the config{', or in its source' * bool(columns)}\n"
                    f"  {columns_line({**kept, **setting})}"
                )
        if said:
            raise self._objection("\nAlso, ".join(said), [*options, *found], uses)

    def _objection(
        self, text: str, names: list[str], uses: dict[str, str] | None = None
    ) -> UnknownColumns:
        ignore = [*self._ignore, *names]
        setting = f"ignore_columns: [{', '.join(map(spelt, ignore))}]"
        advice = f"\nTo train without it, set under data: in the config\n  {setting}"
        return UnknownColumns(text + advice, uses, ignore)


class LenientLedger(Ledger):
    """A column that would spoil training is merely carried along here."""

    def leave(self, *_: Any, **__: Any) -> None:
        pass

    def leave_fields(self, *_: Any, **__: Any) -> None:
        pass


def left_over(
    record: dict[str, Any], used: Collection[str], known: Collection[str]
) -> dict[str, Any]:
    """A table of mixed shapes has empty cells under the `known` names of the other shapes."""
    return {
        name: value
        for name, value in record.items()
        if name not in used and not (fold(name) in known and is_blank(value))
    }


def note(unused: list[str]) -> list[str]:
    """What the plan says of them."""
    names = ", ".join(json.dumps(name[:80], ensure_ascii=False) for name in unused[:_LISTED])
    more = f" and {len(unused) - _LISTED:,} more, which --json lists" * (len(unused) > _LISTED)
    return [f"Columns and turn fields that are not used: {names}{more}."] if unused else []


def _fits(meaning: str, value: Any) -> bool:
    """Whether the part could be read from this cell, so that the advice works."""
    if meaning == "tools":
        return True
    if meaning == "history":
        return isinstance(value, list) and all(isinstance(i, list) and len(i) == 2 for i in value)
    items = value if isinstance(value, list) and meaning in ("input", "reasoning") else [value]
    return all(isinstance(item, str | int | float) for item in items)
