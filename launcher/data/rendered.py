"""Tells a prompt that is already in the template's format, which must not get it twice."""

from collections.abc import Container
from typing import Any

from launcher.data.cells import BadRow
from launcher.data.markers import any_of
from launcher.data.shapes import Conversation
from launcher.data.templates import Template


class Rendered:
    def __init__(self, template: Template, bos: str) -> None:
        self._template, self._bos = template, bos
        self._token = any_of(template.turn_tokens)
        self._stop = any_of(template.stops + template.call_stops)
        # Under GLM the user's header is itself the stop.
        between = template.before_question
        header = self._stop.split(between)[-1].strip() or between.strip()
        self.question_header = header.removeprefix(bos)
        self._header = (template.header or template.before_answer).partition("<think>")[0]
        self._closing = template.before_answer.removesuffix(template.header).strip()
        self._has_tokens = bool(self._token.search(self.question_header + self._header))

    def pair(self, row: Conversation, cells: Container[Any]) -> tuple[str, str] | None:
        """The prompt and the answer to train on, if the row is such a one."""
        users = (i for i, message in enumerate(row.messages) if message["role"] == "user")
        turn = next(users, 0)
        given, answer = row.messages[turn]["content"], row.messages[-1]["content"]
        header, prompt = self._header.strip(), given
        if not header or self.question_header not in given:
            return None
        if answer.lstrip().startswith(header):  # The header may go with either.
            written = self._header if self._header in answer else header
            space, _, answer = answer.partition(written)
            prompt += space + written
        question, asked, rest = prompt.partition(self.question_header or " ")[2].rpartition(header)
        is_pair = len(row.messages) == 2 and not row.uses_tools and given in cells
        if self._has_tokens:
            closed = question.rstrip().endswith(self._closing) or not self._template.header
            rendered = closed and self._token.match(prompt.lstrip()) and not self._stop.search(rest)
        else:
            rendered = is_pair and not rest.strip()
        if not (asked and rendered):
            return None
        if not is_pair:
            raise BadRow(
                f"turn {turn + 1} is already rendered with {self._template.name}. Give the turns "
                "without the template's tokens, or only the rendered prompt and its answer."
            )
        return self._bos + prompt.removeprefix(self._bos), self._through_stop(answer)

    def _through_stop(self, answer: str) -> str:
        stop = self._stop.search(answer)
        if not stop:
            return answer + self._template.stops[0]
        if self._token.sub("", answer[stop.end() :]).strip():
            raise BadRow(
                f"the rendered answer goes on after {stop[0]}, which ends its turn. Give the "
                "conversation as a list of turns without the template's tokens."
            )
        return answer[: stop.end()]
