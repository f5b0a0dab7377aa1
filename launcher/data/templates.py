"""Renders conversations with a chat template.

A template is a program that says nothing about itself, so what it can do is learnt by rendering
small conversations. What it lacks is made up for in Jinja, around it, so that the saved template
alone gives the prompts that training had.
"""

from functools import cached_property, lru_cache, partial
from typing import Any

from launcher.config.data import TEMPLATES, DataConfig
from launcher.data import calls, reasoning
from launcher.data.cells import BadRow
from launcher.data.markers import any_of
from launcher.data.named_templates import fitted, shipped
from launcher.data.probes import (
    ANSWER,
    LAST,
    LATE_SYSTEM,
    NEXT,
    QUESTION,
    RESULT,
    SYSTEM,
    TOOLS,
    between,
    call,
    shared,
)
from launcher.data.template_options import TemplateOptions, is_switch
from launcher.data.tokenizer import template_name
from launcher.data.turns import Message
from launcher.errors import InputError
from launcher.runs.plan import PinnedData

_ADDITIONS = {
    "tools_as_text": "The template ignores tools, so their definitions, calls and results are "
    "written into the turns as JSON text.",
    "definitions_as_text": "The template writes calls but not the tools' definitions, so those "
    "join the system turn as JSON text.",
    "late_system_as_user": "The template has no system turn after the start, so such text joins "
    "the user's turn beside it.",
    "system_as_user": "The template has no system turn, so that text opens the user's turn.",
}
"""The files in jinja/ that data may call for, in the order in which they run."""
_ALTERNATE = "{%- set roles_alternate = true -%}\n"


def _default_system(text: str) -> str:
    """Jinja that gives this system prompt to a conversation that has none, or an empty one."""
    return (
        "{%- if messages[0]['role'] == 'system' and not messages[0]['content'] -%}"
        "{%- set messages = messages[1:] -%}{%- endif -%}\n"
        "{%- if messages[0]['role'] not in ['system', 'developer'] -%}"
        f"{{%- set messages = [{{'role': 'system', 'content': {text!r}}}] + messages -%}}"
        "{%- endif -%}\n"
    )


def _ending(token: str) -> str:
    """Jinja that ends a conversation's last answer with the value of this expression."""
    answered = "messages[-1]['role'] == 'assistant' and not add_generation_prompt"
    return f"{{% if {answered} %}}{{{{ {token} }}}}{{% endif %}}"


class Template:
    def __init__(self, tokenizer: Any, settings: DataConfig, data: PinnedData, bos: str) -> None:
        """`bos` is what the tokenizer puts before a text."""
        self._tokenizer, text = tokenizer, data.template
        self.system_prompt, changes = settings.system_prompt, list[str]()
        if settings.template == "alpaca" or not (text or tokenizer.chat_template):
            self.name = "the Alpaca prompt"
            self._source = ("{{- bos_token -}}" if bos else "") + shipped("alpaca")
        elif text and settings.template and settings.template in TEMPLATES:
            self.name = f"the {settings.template} template"
            self._source, changes = fitted(settings.template, text, tokenizer, bos)
        else:
            self.name = settings.template or template_name(data)
            self._source = text or _one_template(tokenizer.chat_template)
        # The adapter of `init_from` brings the template that was saved with it.
        self.alpaca = shipped("alpaca").strip() in self._source
        self.notes = [f"Conversations are rendered with {self.name}.", *changes]
        self.warnings: list[str] = []
        self.has_offsets: bool = tokenizer.is_fast
        self.knows_think = "</think>" in self._source or "<think>" in self._source
        self.wraps_results = "<tool_response>" in self._source
        self.options = TemplateOptions(tokenizer, self._source, self.name)
        self._added = any_of(tokenizer.added_tokens_encoder)
        self._check_usable(settings.template_options)
        if bos and text and not self._probe([QUESTION, ANSWER]).startswith(bos):
            self.warnings.append(
                f"{self.name} does not start with {{{{ bos_token }}}}, which this model expects."
            )
        self._styles = lru_cache(64)(self._learn_style)
        self._sources = lru_cache(self._build)
        self._learn_header()
        self._learn_stops()
        self._learn_system()
        self._learn_tools()
        self._learn_turn_tokens()

    def source(self, kinds: set[str]) -> str:
        """The Jinja text for data with `tools`, `definitions`, `system` or `late system`."""
        return self._sources(*self._additions(kinds))

    def adaptations(self, kinds: set[str]) -> list[str]:
        return [_ADDITIONS[name] for name in self._additions(kinds)]

    @cached_property
    def named(self) -> set[str]:
        """The roles whose turns' `name` the template writes."""
        turns = [SYSTEM, QUESTION, ANSWER]
        if self.call_form:
            turns[2:2] = self.call_form.fit([call("FirstMark"), RESULT])
        text = self._probe([turn | {"name": f"NameOf{turn['role']}"} for turn in turns], TOOLS)
        return {turn["role"] for turn in turns if f"NameOf{turn['role']}" in text}

    def style(self, options: dict[str, Any]) -> reasoning.Style:
        # Only switches count. A text of each row's own would have it learnt anew each time.
        return self._styles(*(option for option in options.items() if is_switch(option[1])))

    def render(
        self,
        messages: list[Message],
        tools: Any,
        options: dict[str, Any],
        source: str,
        prompt: bool = False,
    ) -> str:
        try:
            return self._render(messages, tools, options, source, prompt)
        except Exception as error:  # A template may raise anything.
            raise BadRow(f"{self.name} rejects this conversation: {error}") from None

    def _render(
        self, messages: list[Message], tools: Any, options: Any, source: str, prompt: bool = False
    ) -> str:
        return self._tokenizer.apply_chat_template(
            messages,
            tools=tools or None,
            chat_template=source,
            add_generation_prompt=prompt,
            tokenize=False,
            **options,
        )

    def _probe(
        self, messages: list[Message], tools: Any = None, prompt: bool = False, options: Any = None
    ) -> str:
        try:
            return self._render(messages, tools, options or {}, self._source, prompt)
        except Exception:
            return ""

    def _additions(self, kinds: set[str]) -> list[str]:
        tools = ["tools_as_text"] * ("tools" in kinds and not self.call_form)
        tools += ["definitions_as_text"] * ("definitions" in kinds and self._lacks_definitions)
        late = "late system" in kinds and self._lacks_late_system
        first = bool("system" in kinds or tools or self.system_prompt) and self._lacks_system
        return tools + ["late_system_as_user"] * late + ["system_as_user"] * first

    def _build(self, *additions: str) -> str:
        joins = "tools_as_text" in additions and self.joins_calls
        source = _ALTERNATE * joins + "".join(map(shipped, additions)) + self._source
        default = _default_system(self.system_prompt) if self.system_prompt else ""
        return default + source.removeprefix(default)

    def _append(self, jinja: str) -> None:
        # Jinja drops a template's last line break.
        self._source = self._source.removesuffix("\n") + jinja

    def _check_usable(self, options: dict[str, Any]) -> None:
        from jinja2 import TemplateSyntaxError

        own, problem = self._source, ""
        # Templates made for tools alone loop over them without asking whether there are any.
        for addition in ("", shipped("content_as_parts"), "{% set tools = tools or [] %}\n"):
            try:
                self._source = addition + self.options.defaults(options) + own
                exchange = self._render([QUESTION, ANSWER], None, {}, self._source)
            except InputError:
                raise
            except Exception as error:
                line = f":{error.lineno}" if isinstance(error, TemplateSyntaxError) else ""
                problem = problem or f"{line}: fails on a question and answer: {error}"
                continue
            if "QuestionMark" in exchange and "AnswerMark" in exchange:
                return
            problem = problem or (
                " leaves out the user's or the assistant's text. "
                "A chat template loops over `messages` and writes each one's `content`."
            )
        raise InputError(f"data.template: {self.name}{problem}")

    def _learn_header(self) -> None:
        """`header` is what the generation prompt and every assistant turn both begin with."""
        asked = between(self._probe([QUESTION]), "QuestionMark")
        prompt = between(self._probe([QUESTION], prompt=True), "QuestionMark")
        answered = between(self._probe([QUESTION, ANSWER]), "QuestionMark", "AnswerMark")
        if asked == prompt and answered.startswith(asked) and answered[len(asked) :].strip():
            prompt = answered.rstrip(" ")
            self._append(f"{{% if add_generation_prompt %}}{{{{ {prompt[len(asked) :]!r} }}}}")
            self._append("{% endif %}")
            self.notes.append("The template has no generation prompt, so one is added.")
        self.before_answer = shared(prompt, answered)
        self.header = self.before_answer[len(shared(asked, self.before_answer)) :]

    def _learn_stops(self) -> None:
        """`stops` end an answer, the first of them that of a conversation's last turn."""
        eos = self._tokenizer.eos_token
        ending = between(self._probe([QUESTION, ANSWER]), "AnswerMark")
        # A question that is not the first one has no default system turn before it.
        self.before_question = between(
            self._probe([QUESTION, ANSWER, NEXT, LAST]), "AnswerMark", "NextMark"
        )
        # Some write the next answer's header without being asked.
        unasked = self._added.split(between(self._probe([QUESTION]), "QuestionMark"), 1)[-1]
        if unasked not in self.before_question and self._added.search(ending.removesuffix(unasked)):
            ending = ending.removesuffix(unasked)
        last, earlier = self._added.findall(ending), self._added.findall(self.before_question)
        # Another token may close the answer's text before the one that ends the turn.
        both = self._added.findall(shared("".join(last), "".join(earlier)))
        if not last:
            if not eos:
                raise InputError(f"data.template: {self.name} ends an answer with no token.")
            self._append(_ending(repr(eos)))
            self.notes.append("The template ends an answer with no special token, so EOS is added.")
            self.stops = [eos]
        elif eos in last and eos in earlier:
            self.stops = [eos]
        else:
            self.stops = both[-1:] or last[:1]
        self.closers = {*last[: last.index(self.stops[0])], *self.stops} if last else {eos}
        # An earlier turn may end otherwise. That is no stop if it also ends the turn's reasoning.
        if earlier and self.stops[0] not in earlier and earlier[0] not in self.style({}).closing:
            self.stops.append(earlier[0])

    def _learn_system(self) -> None:
        self._lacks_system = "SystemMark" not in self._probe([SYSTEM, QUESTION, ANSWER])
        self._lacks_late_system = any(
            turn["content"] not in self._probe(messages)
            for messages in (
                [QUESTION, ANSWER, LATE_SYSTEM, NEXT, LAST],
                [SYSTEM, LATE_SYSTEM, QUESTION, ANSWER],
                [SYSTEM, QUESTION, LATE_SYSTEM, ANSWER],
            )
            for turn in messages
        )

    def _learn_tools(self) -> None:
        """`call_form` is nothing if calls are written as text. `call_stops` end a call."""
        self.call_form = calls.learn(self._probe)
        self.call_stops: list[str] = []
        self._around_result: list[str] = []
        self._lacks_definitions = False
        if self.call_form:
            calling = self.call_form.fit([QUESTION, call("FirstMark"), RESULT, ANSWER])
            last = self._tokens(calling[:2], "FirstMark", tools=TOOLS)
            earlier = self._tokens(calling, "FirstMark", "ResultMark", TOOLS)
            if not set(earlier) & set(self.stops):
                # A call has an end of its own, or else the token that opens the result serves.
                own = last[-1:] != self.stops[:1]
                self.call_stops = last[-1:] if own else earlier[len(last) - 1 :][:1]
                for stop in self.call_stops:
                    eos = repr(self.stops[0])
                    either = f"{stop!r} if messages[-1]['tool_calls'] else {eos}"
                    self._source = self._source.replace(_ending(eos), _ending(either))
            ends = [i for i, token in enumerate(earlier) if token in self.stops + self.call_stops]
            if ends:
                closing = self._tokens(calling, "ResultMark", "AnswerMark", TOOLS)
                self._around_result = earlier[ends[0] + 1 :][:1] + closing[-1:]
                self._lacks_definitions = "ToolMark" not in self._probe(calling, TOOLS)
            else:
                self.call_form, self.call_stops = None, []
        alternates = not (self.call_form or self._probe([QUESTION, ANSWER, ANSWER]))
        self.joins_calls = alternates or _ALTERNATE in self._source

    def _learn_turn_tokens(self) -> None:
        """`turn_tokens` open or end a turn. Think tags are part of what the assistant writes."""
        exchanges = [QUESTION, ANSWER, NEXT, LAST]
        before, _, after = self._probe([SYSTEM, *exchanges]).partition("SystemMark")
        system = self._added.findall(before)
        tokenizer = self._tokenizer
        tokens = [
            *self._tokens(exchanges, "QuestionMark"),
            *self._tokens([QUESTION, ANSWER, LATE_SYSTEM, NEXT], "AnswerMark", "LateMark"),
            *filter(after.lstrip().startswith, self._added.findall(after)[:1]),
            *system[:2],
            *system[-2:],
            *self._around_result,
            *self.stops,
            *self.call_stops,
            *filter(None, [tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token]),
        ]
        self.turn_tokens = {token for token in tokens if "think" not in token.lower()}

    def _learn_style(self, *options: tuple[str, Any]) -> reasoning.Style:
        return reasoning.learn(partial(self._probe, options=dict(options)))

    def _tokens(
        self, messages: list[Message], after: str, before: str = "", tools: Any = None
    ) -> list[str]:
        """The added tokens that the template writes between two marks."""
        return self._added.findall(between(self._probe(messages, tools), after, before))


def _one_template(template: str | dict[str, str]) -> str:
    """A tokenizer may hold one template for conversations with tools and one for the rest."""
    if isinstance(template, str):
        return template
    default = template.get("default", next(iter(template.values()))).removesuffix("\n")
    tool_use = template.get("tool_use", default).removesuffix("\n")
    return f"{{% if tools %}}{tool_use}{{% else %}}{default}{{% endif %}}"
