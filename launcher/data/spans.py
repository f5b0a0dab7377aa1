"""Makes a conversation into texts in which each trained turn follows the prompt that it has in use.

A turn's prompt is what the template gives for the turns before it. The turn is trained where a
rendering goes on from that prompt with all of the turn's texts, no one else's, and a stop token.
Mostly the whole conversation does so for every turn. Where a template rewrites a turn once others
follow, that turn gets a text of its own, and what the template leaves out even then is put in.
"""

import json
import re
from typing import Any, NamedTuple

from launcher.data import calls
from launcher.data.cells import BadRow
from launcher.data.markers import Marked, Quotes, Rendering, any_of, unescaped
from launcher.data.probes import QUESTION
from launcher.data.reasoning import KEYS, think_block
from launcher.data.shapes import Conversation
from launcher.data.templates import Template
from launcher.data.turns import Message

Span = tuple[int, int]

NOTES = {
    "split": "The template rewrites a turn once others follow it. So that each is trained whole, "
    "after the prompt that it has in use, such a conversation gives several examples.",
    "one call": "The template writes one call a turn, so several calls are trained one after "
    "another, each followed by its result.",
    "think block": "The template leaves reasoning out, so it is trained as a think block before "
    "the answer.",
    "no reasoning": "The template's prompt opens the model's reasoning, so answers that have none "
    "teach the model to close it at once.",
    "rendered": "Prompts that are already in the template's format are used as they are.",
}


class Sample(NamedTuple):
    text: str
    spans: list[Span]
    """The characters of each trained turn."""


class Renderer:
    def __init__(self, template: Template, bos: str) -> None:
        self.template, self._bos = template, bos
        self._quotes = Quotes(template.turn_tokens)
        self.turn_token = any_of(template.turn_tokens)
        self.stop = any_of(template.stops + template.call_stops)
        self.opener = any_of(template.turn_tokens - template.closers - set(template.stops))
        # What is left of the text between two turns, once the first one's end is taken away.
        self.asks = self.stop.sub("", template.before_question, 1).strip()
        self._answers = (template.header or template.before_answer).partition("<think>")[0].strip()

    def samples(
        self, row: Conversation, cells: Any, kinds: set[str], unused: set[str]
    ) -> list[Sample]:
        """`cells` are the values of the row's columns. The two sets get what the plan says."""
        if self._is_rendered(row.messages[0]["content"]):
            kinds.add("rendered")
            return [self._as_it_is(row, cells)]
        stops = tuple(self.template.stops)
        for i in row.trained:
            if (content := row.messages[i]["content"].rstrip()).endswith(stops):
                stop = next(stop for stop in stops if content.endswith(stop))
                raise BadRow(
                    f"turn {i + 1} ends with {stop}, which {self.template.name} writes itself. "
                    "Remove it from the text."
                )
        escaped = self._quotes.escape(row)
        if escaped is not row:
            kinds.add("quoted")
        given = {
            name: value for name, value in (escaped.options or {}).items() if value is not None
        }
        options = self.template.options.of_row(given)
        kinds |= {f"option {name}" for name in options}
        unused |= {f"chat_template_kwargs.{name}" for name in given if name not in options}
        unused |= {
            f"messages.name of {message['role']} turns"
            for message in row.messages
            if "name" in message and message["role"] not in self.template.named
        }
        samples = _Row(self, escaped._replace(options=options), kinds).samples()
        for stop in stops[1:]:
            if any(text.endswith(stop, 0, end) for text, spans in samples for _, end in spans):
                kinds.add(f"stop {stop}")
        return samples

    def _is_rendered(self, prompt: str) -> bool:
        """Whether the text opens with a turn token, and is a question up to its answer's header."""
        if not self.turn_token.match(prompt.lstrip()):
            return False
        asked, ending = prompt.partition(self.asks or " ")[2], prompt.rpartition(self._answers)
        if not self._answers or self._answers not in asked:
            return False
        style = self.template.style({})
        return not ending[2].strip() or style.is_open(prompt) or style.is_closed(prompt)

    def _as_it_is(self, row: Conversation, cells: Any) -> Sample:
        prompt, answer = row.messages[0]["content"], row.messages[-1]["content"]
        if len(row.messages) != 2 or row.uses_tools or prompt not in cells:
            raise BadRow(
                f"turn 1 is already rendered with {self.template.name}. Give the turns without "
                "the template's tokens, or the rendered text as a prompt and its answer."
            )
        stop = self.stop.search(answer)
        if stop and answer[stop.end() :].strip():
            raise BadRow(
                f"the rendered answer goes on after {stop[0]}, which ends its turn. Give the "
                "conversation as a list of turns without the template's tokens."
            )
        prompt = self._bos + prompt.removeprefix(self._bos)
        text = prompt + (answer[: stop.end()] if stop else answer + self.template.stops[0])
        return Sample(text, [(len(prompt), len(text))])


class _Row:
    def __init__(self, renderer: Renderer, row: Conversation, kinds: set[str]) -> None:
        self._renderer, self._template, self._kinds = renderer, renderer.template, kinds
        self._tools, template = row.tools, renderer.template
        self._options = row.options or {}
        roles = [message["role"] for message in row.messages]
        own = {"tools": row.uses_tools, "system": roles[0] == "system"}
        own["late system"] = "system" in roles[1:]
        needs = {kind for kind, occurs in own.items() if occurs}
        kinds |= needs
        self._source = template.source(needs)

        turns = [(i, self._fit(message)) for i, message in enumerate(row.messages)]
        form = template.call_form if own["tools"] else None
        if own["tools"] and template.joins_calls:
            turns = self._join_calls(turns, row.trained)
        if form and form.one_a_turn:
            turns = calls.one_a_turn(turns)
            if len(turns) > len(row.messages):
                kinds.add("one call")
        self._places = [place for place, _ in turns]
        self._trained = [i for i, place in enumerate(self._places) if place in row.trained]
        messages = [message for _, message in turns]
        self._messages = form.fit(messages) if form else messages
        self._marked = Marked(self._messages, template.knows_think)
        self._seen: set[int] = set()

    def samples(self) -> list[Sample]:
        whole = self._render_marked(self._marked.messages)
        shared: list[tuple[Rendering, list[Span]]] = [(whole, [])]
        apart: dict[int, Sample] = {}
        for turn in reversed(self._trained):
            prompt = self._prompt(turn, whole)
            for rendering, spans in shared:
                if span := self._span(rendering, turn, prompt):
                    spans.insert(0, span)
                    break
            else:
                last = turn == len(self._messages) - 1
                own = whole if last else self._render_marked(self._marked.messages[: turn + 1])
                if not last and (span := self._span(own, turn, prompt)):
                    shared.insert(0, (own, [span]))
                else:
                    apart[turn] = self._complete(turn, prompt, own)
        for rendering, spans in shared:
            if spans:
                self._seen |= rendering.texts(0, spans[-1][1]).keys()
        self._check_context(list(apart))
        samples = [Sample(rendering.text, spans) for rendering, spans in shared if spans]
        samples += reversed(apart.values())
        if len(samples) > 1:
            self._kinds.add("split")
        return sorted(samples, key=lambda sample: sample.spans[-1][0])

    def _fit(self, message: Message) -> Message:
        if "input" in message and not self._template.alpaca:
            rest = {key: value for key, value in message.items() if key != "input"}
            return rest | {"content": f"{message['content']}\n\n{message['input']}"}
        thinks = "</think>" in message["content"] or not message.keys().isdisjoint(KEYS)
        if thinks and message["role"] == "assistant":
            return self._template.style(self._options).fit(message, self._template.knows_think)
        return message

    def _join_calls(self, turns: calls.Numbered, trained: list[int]) -> calls.Numbered:
        """Where roles must alternate, a call becomes part of an assistant turn just before it."""
        joined = turns[:1]
        for place, turn in turns[1:]:
            first, before = joined[-1]
            if before["role"] != "assistant" or "tool_calls" not in turn:
                joined.append((place, turn))
                continue
            said = before["content"] or "tool_calls" in before
            if said and (first in trained) != (place in trained):
                raise BadRow(
                    f"turns {place} and {place + 1} are one turn in {self._template.name}, "
                    "so need one weight."
                )
            both = before | turn | {"tool_calls": before.get("tool_calls", []) + turn["tool_calls"]}
            for key in both.keys() & ("content", *KEYS):
                both[key] = "\n".join(filter(None, [before.get(key), turn.get(key)]))
            joined[-1] = (place, both)
        return joined

    def _render(self, messages: list[Message], prompt: bool = False, **options: Any) -> str:
        return self._template.render(
            messages, self._tools, self._options | options, self._source, prompt
        )

    def _render_marked(self, messages: list[Message], prompt: bool = False) -> Rendering:
        return Rendering(self._render(messages, prompt))

    def _prompt(self, turn: int, whole: Rendering) -> str:
        """Rendered without markers, so that they cannot have changed what is compared with it."""
        try:
            return unescaped(self._render(self._messages[:turn], prompt=True))
        except BadRow:
            if any(message["role"] != "system" for message in self._messages[:turn]):
                raise
        # A greeting has no prompt in use. It starts after its header.
        found, header = whole.texts(0, len(whole.text)), self._template.header
        first = min((found[n][0] for n in self._marked.of_turn[turn] if n in found), default=0)
        before = whole.text[:first]
        if header and header in before:
            return before.rpartition(header)[0] + header
        if self._renderer.asks in before:
            raise self._refuse(
                turn, "takes a first turn for the user's. Start the conversation with a user turn."
            )
        return before.rstrip(" ")

    def _span(self, rendering: Rendering, turn: int, prompt: str) -> Span | None:
        """Where the turn lies, if the rendering has it whole, right after the prompt."""
        if not rendering.text.startswith(prompt):
            return None
        own = self._marked.of_turn[turn]
        end = self._end(rendering, len(prompt), own)
        if end is None or self._lost(rendering, len(prompt), end, own):
            return None
        return len(prompt), end

    def _end(self, rendering: Rendering, start: int, own: Any) -> int | None:
        """After the first stop token beyond the turn's texts, unless another turn comes first."""
        text, after = rendering.text, start
        # Gemma 4 has words after the call's result, and other turns may have a stop inside.
        while stop := self._renderer.stop.search(text, after):
            after = stop.end()
            touched = rendering.touched(start, after)
            if not touched.issubset(own):
                return None
            if len(touched) == len(own):
                ends = [end for _, end in rendering.texts(start, after).values()]
                opens = self._renderer.opener.search(text, max(ends, default=start), stop.start())
                return None if opens and ends else after
        return None

    def _lost(self, rendering: Rendering, start: int, end: int, own: Any) -> list[int]:
        """Those of the texts that are missing between these places, or a part of which is."""
        found, lost = rendering.texts(start, end), []
        for number in own:
            text = self._marked.texts[number]
            written = rendering.text[slice(*found[number])] if number in found else None
            # Each template has its own way to quote a call's arguments.
            if written is None or not (text.kind == "tool call" or _alike(written, text.words)):
                lost.append(number)
        return lost

    def _complete(self, turn: int, prompt: str, own: Rendering) -> Sample:
        """The prompt, and after it the turn, which the template does not write there itself."""
        style, texts = self._template.style(self._options), self._marked.texts
        numbers = self._marked.of_turn[turn]
        thoughts = [texts[n].words for n in numbers if texts[n].kind == "reasoning"]
        said = [n for n in numbers if texts[n].kind != "reasoning"]
        if thoughts and style.is_closed(prompt):
            raise self._refuse(
                turn,
                "gives a prompt that leaves no room for this turn's reasoning. "
                + self._how_to_think(turn),
            )
        about = re.search("th[io]", style.prefill + style.lead, re.IGNORECASE)
        if style.prefill.strip() and style.lead.strip() and not about:
            raise self._refuse(
                turn,
                f"ends its prompt with {style.prefill!r}, but starts the answer with "
                f"{style.lead!r}. Set data.template to one in which they agree.",
            )
        before = prompt.removesuffix(style.prefill)
        if own.text.startswith(before):
            self._seen |= own.texts(0, len(before)).keys()
        if thoughts or not own.text.startswith(before):
            own, before = self._alone(turn)
        start, end = len(before), self._end(own, len(before), said)
        if lost := self._lost(own, start, end or len(own.text), said):
            raise self._refuse(turn, self._left_out(lost[0]))
        if end is None or not own.text.startswith(before):
            raise self._refuse(turn, "does not end this turn with a stop token.")
        self._seen.update(numbers)
        if thoughts and not style.native:
            self._kinds.add("think block")
        elif not thoughts and style.is_open(prompt):
            self._kinds.add("no reasoning")
        text = prompt + style.completion(prompt, "\n\n".join(thoughts), own.text[start:end])
        return Sample(text, [(len(prompt), len(text))])

    def _alone(self, turn: int) -> tuple[Rendering, str]:
        """The turn without reasoning as the answer to a first question, and the text before it."""
        message = {k: v for k, v in self._marked.messages[turn].items() if k not in KEYS}
        _, _, closing, answer = think_block(message["content"], self._template.knows_think)
        message["content"] = answer.lstrip() if closing else answer
        own = self._render_marked([QUESTION, message])
        style = self._template.style(self._options)
        header = unescaped(self._render([QUESTION], prompt=True)).rpartition("QuestionMark")[2]
        asked = own.text.partition("QuestionMark")[0] + "QuestionMark"
        return own, asked + header.removesuffix(style.prefill)

    def _how_to_think(self, turn: int) -> str:
        for name in self._template.options.names:
            for value in (True, False) if re.search("think|reason", name) else ():
                try:
                    prompt = self._render(self._messages[:turn], True, **{name: value})
                except BadRow:
                    continue
                if not self._template.style(self._options | {name: value}).is_closed(prompt):
                    setting = f"{{{name}: {json.dumps(value)}}}"
                    if name in self._options:
                        return f"Set the row's chat_template_kwargs to {setting}."
                    return f"Set data.template_options: {setting}."
        return "Remove the reasoning, or set data.template to one for a model that reasons."

    def _check_context(self, apart: list[int]) -> None:
        """Every text before the last trained turn must have been in some prompt, or trained."""
        texts = self._marked.texts[: self._marked.of_turn[self._trained[-1]].start]
        for turn in apart:
            if turn and not self._seen.issuperset(range(len(texts))):
                prompt = self._render_marked(self._marked.messages[:turn], prompt=True)
                self._seen |= prompt.texts(0, len(prompt.text)).keys()
        for number, text in enumerate(texts):
            if number in self._seen:
                continue
            if text.kind not in ("reasoning", "words beside a call"):
                raise self._refuse(text.turn, self._left_out(number))
            self._kinds.add("forgotten")

    def _left_out(self, number: int) -> str:
        text = self._marked.texts[number]
        message = self._messages[text.turn]
        what, advice = f"this turn's {text.kind}", "Remove it"
        if text.kind == "tool call" and len(message["tool_calls"]) > 1:
            what, advice = "one of this turn's calls", "Put each call's result after the turn"
        elif text.kind == "words beside a call":
            what, advice = "the words beside this turn's call", "Remove them"
        elif "</think>" in text.words:
            what, advice = "the text before a </think> in this turn", "Remove that tag"
        return f"leaves out {what}. {advice}, or set data.template to one that has room for it."

    def _refuse(self, turn: int, why: str) -> BadRow:
        return BadRow(f"turn {self._places[turn] + 1}: {self._template.name} {why}")


def _alike(written: str, words: str) -> bool:
    """A template may change white space, or write a text as a JSON string."""
    if written == words:
        return True
    forms = (words, json.dumps(words)[1:-1], json.dumps(words, ensure_ascii=False)[1:-1])
    return any(written.split() == form.split() for form in forms)
