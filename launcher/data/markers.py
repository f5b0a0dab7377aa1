"""Tells the row's own texts from what a template writes around them.

Each text is put between two numbered markers before it is rendered, and they are taken out again
afterwards. So its place is known without searching for its words, and so is its absence.
"""

import json
import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

from launcher.data.cells import BadRow
from launcher.data.reasoning import KEYS, think_block
from launcher.data.shapes import Conversation
from launcher.data.turns import Message

# In ASCII, which `tojson` and `string` leave alone.
_SIGN = "@k9w"
_MARKER = re.compile(rf"{_SIGN}(\d+);")
_ESCAPE = f"{_SIGN};"
BREAK = "\ufdd0"
"""No token reaches across this non-character, whose own tokens are dropped afterwards."""

_as_json = json.JSONEncoder(ensure_ascii=False, check_circular=False, default=str).encode

Kind = Literal["text", "reasoning", "words beside a call", "tool call"]


class Text(NamedTuple):
    turn: int
    kind: Kind
    words: str


class Rendering:
    """A template's output without the markers. Text number n lies between 2n and 2n + 1."""

    def __init__(self, marked: str) -> None:
        pieces = _MARKER.split(unescaped(marked))
        self.text = "".join(pieces[::2])
        self._markers: list[tuple[int, int]] = []
        at = 0
        for piece, number in zip(pieces[::2], pieces[1::2], strict=False):
            at += len(piece)
            self._markers.append((at, int(number)))

    def texts(self, start: int, end: int) -> dict[int, tuple[int, int]]:
        """Where each text first lies that is between these places from its start to its end."""
        opened: dict[int, int] = {}
        found: dict[int, tuple[int, int]] = {}
        for at, marker in self._between(start, end):
            number, closes = divmod(marker, 2)
            if not closes:
                opened[number] = at
            elif number in opened:
                found.setdefault(number, (opened[number], at))
        return found

    def touched(self, start: int, end: int) -> set[int]:
        """The texts that begin or end between these places."""
        return {n // 2 for at, n in self._between(start, end) if at != (start if n % 2 else end)}

    def _between(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        for i in range(bisect_left(self._markers, (start, 0)), len(self._markers)):
            if self._markers[i][0] > end:
                return
            yield self._markers[i]


class Marked:
    """Messages with markers around every text."""

    def __init__(self, messages: list[Message], bare_think: bool) -> None:
        self.texts: list[Text] = []
        self.of_turn: list[range] = []
        self.messages: list[Message] = []
        for turn, message in enumerate(messages):
            first = len(self.texts)
            self.messages.append(self._message(message, turn, bare_think))
            self.of_turn.append(range(first, len(self.texts)))

    def _message(self, message: Message, turn: int, bare_think: bool) -> Message:
        marked = dict(message)
        if message["role"] != "assistant":
            for key in message.keys() & ("content", "input"):
                marked[key] = self._mark(message[key], turn, "text")
            return marked
        if message.get(KEYS[0]):
            marked |= dict.fromkeys(KEYS, self._mark(message[KEYS[0]], turn, "reasoning"))
        opening, thought, closing, answer = think_block(message, bare_think)
        calls = message.get("tool_calls")
        marked["content"] = (
            f"{opening}{self._mark(thought, turn, 'reasoning')}{closing}"
            f"{self._mark(answer, turn, 'words beside a call' if calls else 'text')}"
        )
        if calls:
            marked["tool_calls"] = [
                call | {"function": self._values(call["function"], turn)} for call in calls
            ]
        return marked

    def _values(self, value: Any, turn: int) -> Any:
        if isinstance(value, dict):
            return {key: self._values(item, turn) for key, item in value.items()}
        if isinstance(value, list):
            return [self._values(item, turn) for item in value]
        return self._mark(value, turn, "tool call") if isinstance(value, str) else value

    def _mark(self, text: str, turn: int, kind: Kind) -> str:
        """White space stays outside of the markers, where the template can trim it."""
        if not (words := text.strip()):
            return text
        number, start = 2 * len(self.texts), len(text) - len(text.lstrip())
        self.texts.append(Text(turn, kind, unescaped(words)))
        after = text[start + len(words) :]
        return f"{text[:start]}{_SIGN}{number};{words}{_SIGN}{number + 1};{after}"


class Quotes:
    """Keeps the tokens that open and end turns from doing so where a row quotes them."""

    def __init__(self, tokens: Iterable[str]) -> None:
        self._pattern = any_of([*(t for t in tokens if len(t) > 1), _SIGN, BREAK])

    def escape(self, row: Conversation) -> Conversation:
        """The same object, if the row quotes none."""
        # Searching one string is much quicker than walking through tools' definitions.
        if not self._pattern.search(_as_json(row)):
            return row
        return Conversation(*self._escape(list(row)))

    def _escape(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._escape(item) for item in value]
        return self._pattern.sub(_broken, value) if isinstance(value, str) else value


def _broken(token: re.Match[str]) -> str:
    if token[0] == BREAK:
        raise BadRow("the row holds U+FDD0, which is not a character. Remove it.")
    # Tokenizers part punctuation from letters anyway, so a break there changes no other token.
    at = next((i for i, char in enumerate(token[0]) if i and char.isalnum()), 1)
    return token[0][:at] + _ESCAPE + token[0][at:]


def unescaped(text: str) -> str:
    return text.replace(_ESCAPE, BREAK)


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted((token for token in tokens if token.strip()), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
