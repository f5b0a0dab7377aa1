"""Renders conversations with a chat template, and finds the assistant's turns in the text.

A template is a program that says nothing about itself, so what it can do is learnt by rendering
small conversations. What it lacks is made up for in Jinja, ahead of it, so that the saved template
alone renders a conversation as training did.
"""

import re
from collections.abc import Iterator
from importlib import resources
from itertools import pairwise
from typing import Any

from launcher.data.cells import BadRow
from launcher.data.shapes import Conversation
from launcher.data.turns import Message
from launcher.errors import InputError

_QUESTION = {"role": "user", "content": "QuestionMark"}
_ANSWER = {"role": "assistant", "content": "AnswerMark"}
_SYSTEM = {"role": "system", "content": "SystemMark"}
_FOLLOW_UP = [{"role": "user", "content": "NextMark"}, {"role": "assistant", "content": "LastMark"}]
_CALL = {"type": "function", "function": {"name": "call_mark", "arguments": {"x": "y"}}}
_CALLING: list[Message] = [
    _QUESTION,
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "ResultMark"},
    _ANSWER,
]
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}}
_TOOL = {"name": "call_mark", "description": "ToolMark", "parameters": _PARAMETERS}
_TOOLS = [{"type": "function", "function": _TOOL}]
_UNLIKE_ANY_TEXT = "\U0010fffd"


def _shipped(name: str) -> str:
    return (resources.files(__package__) / "jinja" / f"{name}.jinja").read_text(encoding="utf-8")


class Template:
    def __init__(self, tokenizer: Any, setting: str | None, text: str | None, bos: str) -> None:
        """`setting` is `data.template`, `text` that file's, and `bos` what the tokenizer adds."""
        self._tokenizer = tokenizer
        self._alpaca = setting == "alpaca" or not (text or tokenizer.chat_template)
        if self._alpaca:
            self.name = "the Alpaca prompt"
            self._source = ("{{- bos_token -}}" if bos else "") + _shipped("alpaca")
        else:
            self.name = setting or "the model's chat template"
            self._source = text or _one_template(tokenizer.chat_template)
        self.notes = [f"Conversations are rendered with {self.name}."]
        self.warnings: list[str] = []
        self._added = _any_of(tokenizer.added_tokens_encoder)
        exchange = self._check_usable()
        if bos and text and not exchange.startswith(bos):
            self.warnings.append(
                f"{self.name} does not start with {{{{ bos_token }}}}, which this model expects."
            )
        self._learn_ends(exchange)
        self._learn_header()
        self._lacks_system = "SystemMark" not in self._probe([_SYSTEM, _QUESTION, _ANSWER])
        self._learn_tools()

    def source(self, tools: bool, system: bool) -> str:
        """The Jinja text for data that has tools, or system turns."""
        as_text = tools and self._lacks_tools
        as_user = (system or as_text) and self._lacks_system
        return self._as_text * as_text + self._as_user * as_user + self._source

    def adaptations(self, tools: bool, system: bool) -> list[str]:
        notes = {
            self._as_text: "The template ignores tools, so their definitions, calls and results "
            "are written into the turns as JSON text.",
            self._as_user: "The template has no system turn, so that text opens the user's turn.",
        }
        return [note for part, note in notes.items() if part in self.source(tools, system)]

    def fit(self, row: Conversation) -> Conversation:
        """The row as this template takes it."""
        messages = row.messages
        if not self._alpaca:
            messages = [
                {"role": "user", "content": f"{m['content']}\n\n{m['input']}"}
                if "input" in m
                else m
                for m in messages
            ]
        return row._replace(messages=_numbered(messages) if self._needs_ids else messages)

    def render(self, row: Conversation) -> str:
        try:
            return self._render(row.messages, row.tools, self._source_for(row))
        except Exception as error:  # A template may raise anything.
            raise BadRow(f"{self.name} rejects this conversation: {error}") from None

    def spans(self, row: Conversation, text: str) -> Iterator[tuple[int, int]]:
        """Where in `text` each trained turn lies: after its prompt, through its end-of-turn."""
        source, end = self._source_for(row), 0
        if self._alternates and self._lacks_tools:
            self._check_joined_calls(row)
        for i in row.trained:
            start = self._start(row, i, source, text, end)
            end = self._end(row.messages[i], text, start, last=i == len(row.messages) - 1)
            yield start, end

    def _check_joined_calls(self, row: Conversation) -> None:
        """Where roles must alternate, a call becomes part of an assistant turn just before it."""
        for i, (before, turn) in enumerate(pairwise(row.messages)):
            joined = before["role"] == "assistant" and "tool_calls" in turn
            if joined and before["content"] and (i in row.trained) != (i + 1 in row.trained):
                raise BadRow(
                    f"turns {i + 1} and {i + 2} are one turn in {self.name}, so need one weight."
                )

    def _source_for(self, row: Conversation) -> str:
        return self.source(row.uses_tools, row.messages[0]["role"] == "system")

    def _start(self, row: Conversation, i: int, source: str, text: str, earliest: int) -> int:
        prompt = self._probe(row.messages[:i], row.tools, source, prompt=True)
        if prompt and text.startswith(prompt) and prompt.endswith(self._header):
            return len(prompt)
        # The template writes a turn differently once others follow it. So keep them all, and see
        # where the text first changes when this one says something else.
        other: Message = {"role": "assistant", "content": _UNLIKE_ANY_TEXT}
        if calls := row.messages[i].get("tool_calls"):
            renamed = [c | {"function": c["function"] | {"name": _UNLIKE_ANY_TEXT}} for c in calls]
            others = [other, other | {"tool_calls": renamed}]
        else:
            others = [other]
        for other in others:
            changed = self._probe(
                [*row.messages[:i], other, *row.messages[i + 1 :]], row.tools, source
            )
            if _UNLIKE_ANY_TEXT in changed:
                start = _common_length(text, changed)
                header = text.rfind(self._header, earliest, start) if self._header else -1
                if header >= 0 and not self._ends.search(text, header + len(self._header), start):
                    return header + len(self._header)
                return start if prompt.endswith(" ") else len(text[:start].rstrip(" "))
        raise BadRow(f"turn {i + 1}: {self.name} leaves this turn out, so it cannot be trained.")

    def _end(self, message: Message, text: str, start: int, last: bool) -> int:
        # The turn may itself quote an end-of-turn token, so look for that only after its words.
        names = [call["function"]["name"] for call in message.get("tool_calls", [])]
        for words in names or [message["content"].rpartition("</think>")[2].strip()]:
            if (found := text.find(words, start)) >= 0:
                start = found + len(words)
        if not (last or names or self._earlier_stops):
            return start
        stop = self._ends.search(text, start)
        return stop.end() if stop else len(text)

    def _render(
        self, messages: list[Message], tools: Any, source: str, prompt: bool = False
    ) -> str:
        return self._tokenizer.apply_chat_template(
            messages,
            tools=tools or None,
            chat_template=source,
            add_generation_prompt=prompt,
            tokenize=False,
        )

    def _probe(
        self, messages: list[Message], tools: Any = None, source: str = "", prompt: bool = False
    ) -> str:
        """The text, or nothing if the template rejects the conversation."""
        try:
            return self._render(messages, tools, source or self._source, prompt)
        except Exception:
            return ""

    def _check_usable(self) -> str:
        try:
            exchange = self._render([_QUESTION, _ANSWER], None, self._source)
        except Exception as error:
            line = f":{error.lineno}" if hasattr(error, "lineno") else ""
            raise InputError(
                f"data.template: {self.name}{line}: fails on a question and answer: {error}"
            ) from None
        if "QuestionMark" not in exchange or "AnswerMark" not in exchange:
            raise InputError(
                f"data.template: {self.name} leaves out the user's or the assistant's text. "
                "A chat template loops over `messages` and writes each one's `content`."
            )
        return exchange

    def _learn_ends(self, exchange: str) -> None:
        """`stops` end the assistant's last turn; an earlier turn may end otherwise."""
        eos = self._tokenizer.eos_token
        last = self._added.findall(exchange.partition("AnswerMark")[2])
        if not last:
            if not eos:
                raise InputError(f"data.template: {self.name} ends an answer with no token.")
            # Jinja drops a template's last line break.
            self._source = self._source.removesuffix("\n") + (
                "{% if messages[-1]['role'] == 'assistant' %}{{ eos_token }}{% endif %}"
            )
            self.notes.append("The template ends an answer with no special token, so EOS is added.")
        longer = self._probe([_QUESTION, _ANSWER, *_FOLLOW_UP])
        earlier = self._added.findall(longer.partition("AnswerMark")[2].partition("NextMark")[0])
        if eos in last and eos in earlier:  # Another token may close the answer's text before it.
            last = earlier = [eos]
        self.stops: list[str] = last[:1] or [eos]
        self._earlier_stops = earlier[:1]

    def _learn_header(self) -> None:
        """What the generation prompt and every assistant turn both begin with."""
        asked, prompt = self._probe([_QUESTION]), self._probe([_QUESTION], prompt=True)
        answered = self._probe([_QUESTION, _ANSWER, *_FOLLOW_UP]) or prompt
        tails = [text.partition("QuestionMark")[2] for text in (asked, prompt, answered)]
        header = tails[1][: _common_length(tails[1], tails[2])]
        # A template that ignores add_generation_prompt still writes a header before the answer.
        if tails[0] == tails[1] and "AnswerMark" in answered:
            header = tails[2].partition("AnswerMark")[0].rstrip(" ")
        self._header = header[_common_length(tails[0], header) :]

    def _learn_tools(self) -> None:
        self._as_text, self._as_user = _shipped("tools_as_text"), _shipped("system_as_user")
        self._alternates = not self._probe([_QUESTION, _ANSWER, _ANSWER])
        if self._alternates:
            self._as_text = "{%- set roles_alternate = true -%}\n" + self._as_text
        plain = self._probe(_CALLING, _TOOLS)
        self._needs_ids = not plain and bool(self._probe(_numbered(_CALLING), _TOOLS))
        calling = _numbered(_CALLING) if self._needs_ids else _CALLING
        text, call = self._probe(calling, _TOOLS), self._probe(calling[:2], _TOOLS)
        shown = "ToolMark" in text and "ResultMark" in text
        self._lacks_tools = not shown or call.count("call_mark") < 2
        before_result = text.partition("ResultMark")[0]
        ends = self.stops + self._earlier_stops
        if not (
            self._lacks_tools or _any_of(ends).search(before_result.rpartition("call_mark")[2])
        ):
            # A call has an end of its own, or else the token that opens the result serves.
            closing = self._added.findall(call.rpartition("call_mark")[2])[-1:]
            after_call = before_result[len(call.removesuffix(self.stops[0])) :]
            opening = self._added.findall(after_call)[:1]
            self.stops += opening if closing == self.stops else closing
            self._lacks_tools = len(self.stops) == 1
        self._ends = _any_of(self.stops + self._earlier_stops)


def _any_of(tokens: Any) -> re.Pattern[str]:
    longest_first = sorted((token for token in tokens if token.strip()), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _common_length(one: str, other: str) -> int:
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if one.startswith(other[:middle]) else (low, middle - 1)
    return low


def _one_template(template: str | dict[str, str]) -> str:
    """A tokenizer may hold one template for conversations with tools and one for the rest."""
    if isinstance(template, str):
        return template
    default = template.get("default", next(iter(template.values()))).removesuffix("\n")
    tool_use = template.get("tool_use", default).removesuffix("\n")
    return f"{{% if tools %}}{tool_use}{{% else %}}{default}{{% endif %}}"


def _numbered(messages: list[Any]) -> list[Message]:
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
