"""Makes a conversation into texts in which each trained turn follows the prompt that it has in use.

A turn's prompt is what the template gives for the turns before it. The turn is trained where a
rendering goes on from that prompt with all of the turn's texts, no one else's, and a stop token.
Mostly the whole conversation does so for every turn. Where a template rewrites a turn once others
follow, that turn gets a text of its own, and what the template leaves out even then is put in.
"""

import json
import re
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from launcher.data import calls, probes
from launcher.data.cells import BadRow, UnknownColumns
from launcher.data.markers import BREAK, Marked, Quotes, Rendering, any_of, unescaped
from launcher.data.probes import QUESTION
from launcher.data.reasoning import KEYS, quotes_closing_tag, think_block
from launcher.data.rendered import Rendered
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
    "default system": "Conversations without a system prompt get data.system_prompt. The saved "
    "template gives it too, so it need not be passed in use.",
}


class RenderedText(NamedTuple):
    text: str
    spans: list[Span]
    """The characters of each trained turn."""


class Renderer:
    def __init__(self, template: Template, bos: str) -> None:
        self.template = template
        self._quotes = Quotes(template.turn_tokens)
        self.stop = any_of(template.stops + template.call_stops)
        self.opener = any_of(template.turn_tokens - template.closers - set(template.stops))
        self.rendered = Rendered(template, bos)

    def samples(
        self, row: Conversation, cells: Container[Any], kinds: set[str], unused: set[str]
    ) -> list[RenderedText]:
        """`cells` are the values of the row's columns. The two sets get what the plan says."""
        if pair := self.rendered.pair(row, cells):
            if self.template.system_prompt:
                raise UnknownColumns(
                    "the prompt is already in the template's format, so data.system_prompt cannot "
                    "be put into it. Give the prompt as plain text, or leave that key out."
                )
            kinds.add("rendered")
            return [RenderedText("".join(pair), [(len(pair[0]), sum(map(len, pair)))])]
        stops = tuple(self.template.stops)
        for i in row.trained:
            if (content := row.messages[i]["content"].rstrip()).endswith(stops):
                stop = next(stop for stop in stops if content.endswith(stop))
                raise BadRow(
                    f"turn {i + 1} ends with {stop}, which {self.template.name} writes itself. "
                    "Remove it from the text."
                )
        written = len(row.messages)
        if self.template.system_prompt and (prompted := self._with_system(row)):
            kinds.add("default system")
            row = prompted
        if row.uses_tools and self.template.wraps_results:
            row = row._replace(messages=list(map(calls.unwrapped, row.messages)))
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
        added = len(row.messages) - written
        samples = _Row(self, escaped._replace(options=options), kinds, added).samples()
        for stop in stops[1:]:
            if any(text.endswith(stop, 0, end) for text, spans in samples for _, end in spans):
                kinds.add(f"stop {stop}")
        return samples

    def _with_system(self, row: Conversation) -> Conversation | None:
        """The row with `data.system_prompt`, unless it has a system prompt of its own."""
        first = row.messages[0]
        if first["role"] == "system" and first["content"]:
            return None
        added = int(first["role"] != "system")
        system = {"role": "system", "content": self.template.system_prompt}
        return row._replace(
            messages=[system, *row.messages[1 - added :]], trained=[i + added for i in row.trained]
        )


class _Row:
    def __init__(self, renderer: Renderer, row: Conversation, kinds: set[str], added: int) -> None:
        """`added` turns at its start are not in the user's file."""
        self._added = added
        self._renderer, self._template, self._kinds = renderer, renderer.template, kinds
        self._tools, template = row.tools, renderer.template
        self._options = row.options or {}
        roles = [message["role"] for message in row.messages]
        own = {"tools": row.uses_tools, "system": roles[0] == "system"}
        own |= {"definitions": bool(row.tools), "late system": "system" in roles[1:]}
        needs = {kind for kind, occurs in own.items() if occurs}
        kinds |= needs
        self._source = template.source(needs)

        turns = [(i, self._fit(message)) for i, message in enumerate(row.messages)]
        form = template.call_form if own["tools"] else None
        if own["tools"] and template.joins_calls:
            turns = calls.joined(turns, row.trained, template.name)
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

    def samples(self) -> list[RenderedText]:
        whole = self._render_marked(self._marked.messages)
        shared: list[tuple[Rendering, list[Span]]] = [(whole, [])]
        apart: dict[int, RenderedText] = {}
        for turn in reversed(self._trained):
            prompt = self._prompt(turn, whole)
            if turn == self._trained[-1] and not whole.text.startswith(prompt):
                whole = self._with_plain_system(whole)
                shared = [(whole, [])]
            # The text that was begun last may have this turn too, or else the whole.
            for rendering, spans in shared[:1] + shared[1:][-1:]:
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
        samples = list(apart.values())
        for rendering, spans in shared:
            if spans:
                self._seen |= rendering.texts(0, spans[-1][1]).keys()
                samples.append(RenderedText(rendering.text, spans))
        self._check_context(list(apart))
        if len(samples) > 1:
            self._kinds.add("split")
            samples = [RenderedText(text[: spans[-1][1]], spans) for text, spans in samples]
        return sorted(map(self._close_at_once, samples), key=lambda sample: sample.spans[-1][0])

    def _with_plain_system(self, whole: Rendering) -> Rendering:
        """A template may take switches out of the system turn, which markers would disturb."""
        if self._messages[0]["role"] != "system":
            return whole
        found = whole.texts(0, len(whole.text))
        numbers = self._marked.of_turn[0]
        if not found.keys() >= set(numbers) or not self._lost(whole, 0, len(whole.text), numbers):
            return whole
        self._seen.update(numbers)
        self._marked.messages[0] = self._messages[0]
        return self._render_marked(self._marked.messages)

    def _close_at_once(self, sample: RenderedText) -> RenderedText:
        """Notes a last turn that has no reasoning, though its prompt has opened some."""
        text, (start, end) = sample.text, sample.spans[-1]
        style = self._template.style(self._options)
        closes = text[start : start + 64].lstrip().startswith(style.closing.strip())
        if not (closes and style.is_open(text[:start])):
            return sample
        self._kinds.add("no reasoning")
        if text[start - 1 : start + 1] != "\n\n" or not self._template.has_offsets:
            return sample
        # The two line breaks would be one token, which the prompt in use does not end with.
        return RenderedText(
            text[:start] + BREAK + text[start:], [*sample.spans[:-1], (start, end + 1)]
        )

    def _fit(self, message: Message) -> Message:
        if "input" in message and not self._template.alpaca:
            rest = {key: value for key, value in message.items() if key != "input"}
            return rest | {"content": f"{message['content']}\n\n{message['input']}"}
        thinks = "</think>" in message["content"] or not message.keys().isdisjoint(KEYS)
        if thinks and message["role"] == "assistant":
            if self._template.knows_think and quotes_closing_tag(message):
                raise BadRow(
                    f"an answer quotes </think>, so {self._template.name} would take the text "
                    "before it for reasoning. Remove the tag, or give the turn reasoning_content."
                )
            return self._template.style(self._options).fit(message)
        return message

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
        if self._renderer.rendered.question_header in before:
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
        thoughts = [n for n in own if self._marked.texts[n].kind == "reasoning"]
        if thoughts:
            # A think block in the content may have come after the template's own.
            first = rendering.texts(len(prompt), end)[thoughts[0]][0]
            tags = prompt.rstrip()[-len("</think>") :] + rendering.text[len(prompt) : first]
            if "</think>" in tags or tags.count("<think>") > 1:
                return None
        return len(prompt), end

    def _end(self, rendering: Rendering, start: int, own: Sequence[int]) -> int | None:
        """After the first stop token beyond the turn's texts, unless another turn comes first."""
        text, after = rendering.text, start
        while stop := self._renderer.stop.search(text, after):
            after = stop.end()
            touched = rendering.touched(start, after)
            if not touched.issubset(own):
                return None
            if len(touched) == len(own):
                break
        else:
            return None
        # An empty turn has no markers. After a call, the template has more of its own to write.
        found = rendering.texts(start, after)
        if found and all(self._marked.texts[number].kind != "tool call" for number in found):
            last = max(end for _, end in found.values())
            if self._renderer.opener.search(text, last, stop.start()):
                return None
        return after

    def _lost(self, rendering: Rendering, start: int, end: int, own: Sequence[int]) -> list[int]:
        """Those of the texts that are missing between these places, or a part of which is."""
        found, lost = rendering.texts(start, end), []
        for number in own:
            text = self._marked.texts[number]
            written = rendering.text[slice(*found[number])] if number in found else None
            # Each template has its own way to quote a call's arguments.
            if written is None or not (text.kind == "tool call" or _holds(written, text.words)):
                lost.append(number)
        return lost

    def _complete(self, turn: int, prompt: str, own: Rendering) -> RenderedText:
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
        self._require_agreement(turn, style.prefill, style.lead)
        before = prompt.removesuffix(style.prefill)
        if own.text.startswith(before):
            self._seen |= own.texts(0, len(before)).keys()
        if thoughts or not own.text.startswith(before):
            own, before = self._alone(turn)
        start, end = len(before), self._end(own, len(before), said)
        if lost := self._lost(own, start, end or len(own.text), said):
            raise self._refuse(turn, self._left_out(lost[0]))
        if end is None:
            raise self._refuse(turn, "does not end this turn with a stop token.")
        self._seen.update(numbers)
        if thoughts and not style.native:
            self._kinds.add("think block")
        text = prompt + style.completion(prompt, "\n\n".join(thoughts), own.text[start:end])
        return RenderedText(text, [(len(prompt), len(text))])

    def _alone(self, turn: int) -> tuple[Rendering, str]:
        """The turn without reasoning as the answer to a first question, and the text before it."""
        _, _, closing, answer = think_block(self._marked.messages[turn], self._template.knows_think)
        message = {k: v for k, v in self._marked.messages[turn].items() if k not in KEYS}
        message["content"] = answer.lstrip() if closing else answer
        own = self._render_marked([QUESTION, message])
        opening, question, rest = own.text.partition(QUESTION["content"])
        header = self._template.style(self._options).header
        common = probes.shared(header, rest[: 2 * len(header)])
        self._require_agreement(turn, header[len(common) :], rest[len(common) :][:20])
        return own, opening + question + common

    def _require_agreement(self, turn: int, prompted: str, written: str) -> None:
        """Where a prompt and a turn part, only tags for reasoning are known to be replaceable."""
        if prompted.strip() and written.strip() and not re.search("(?i)think|thought", prompted):
            raise self._refuse(
                turn,
                f"ends its prompt with {prompted[-40:]!r}, but starts this turn with {written!r}. "
                "Set data.template to one in which they agree.",
            )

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
        elif text.kind == "tool call" and not self._tools:
            advice = 'Give the row its "tools"'
        elif text.kind == "words beside a call":
            what, advice = "the words beside this turn's call", "Remove them"
        elif "</think>" in text.words:
            what, advice = "the text before a </think> in this turn", "Remove that tag"
        return f"leaves out {what}. {advice}, or set data.template to one that has room for it."

    def _refuse(self, turn: int, why: str) -> BadRow:
        number = self._places[turn] + 1 - self._added
        place = f"turn {number}" if number else "data.system_prompt"
        return BadRow(f"{place}: {self._template.name} {why}")


def _holds(written: str, words: str) -> bool:
    """A template may change white space and escape characters, which loses no letter or digit."""
    if written == words:
        return True
    forms = ((words, iter(written)), (json.dumps(words), iter(written)))
    return any(all(char in left for char in form if char.isalnum()) for form, left in forms)
