"""Ollama's Modelfile, whose Go template gives the prompts that the Jinja template gives.

Conversations of marks are rendered, and what stands between the marks is kept as Go's strings.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from launcher.data.cells import BadRow
from launcher.data.turns import Message
from launcher.errors import InputError
from launcher.inference.prompts import Prompter, of_messages

_SYSTEM = "SystemMark"
_MARKS = ("FirstMark", "SecondMark", "ThirdMark", "FourthMark", "FifthMark")
_USUAL_CONTEXT = 4096
_SAMPLING = {"top_k": 50, "top_p": 1.0, "min_p": 0.0, "temperature": 1.0}
"""transformers' defaults, where Ollama has others."""


class _Frame(NamedTuple):
    """What stands before a turn's text, and last what ends the prompt."""

    only: str
    first: str
    answer: str
    question: str
    last_question: str
    end: str


@dataclass(frozen=True)
class GoTemplate:
    text: str
    system: str | None = None
    """The default system prompt."""

    @classmethod
    def of(cls, prompter: Prompter, adds_bos: bool) -> "GoTemplate":
        """`adds_bos` says that Ollama puts that token before the prompt by itself."""
        if not prompter.has_template:
            return cls("{{ .Prompt }}")
        added_bos = prompter.tokenizer.bos_token if adds_bos else ""
        if not (plain := _frame(prompter, [], added_bos)):
            raise InputError(
                "export: this chat template does more than put fixed text between the turns, so "
                "no Modelfile can be made of it. Export `gguf` for llama-server, which reads Jinja."
            )
        prompted = _frame(prompter, [{"role": "system", "content": _SYSTEM}], added_bos)
        if not prompted:
            return cls(_loop(plain))
        lines = ["{{- if .System }}", _loop(prompted), "{{- else }}", _loop(plain), "{{- end }}"]
        return cls("\n".join(lines), _default_system(plain, prompted))


def modelfile(
    model: str, template: GoTemplate, stops: Sequence[str], generation: dict[str, Any], longest: int
) -> str:
    """`generation` is generation_config.json. Ollama's own defaults penalize repetition."""
    given = {key: generation.get(key) for key in _SAMPLING}
    sampling = _SAMPLING | {key: value for key, value in given.items() if value is not None}
    parameters = (sampling if generation.get("do_sample") else {"temperature": 0}) | {
        "repeat_penalty": 1
    }
    parameters |= {"num_ctx": longest} if longest > _USUAL_CONTEXT else {}
    lines = [f"FROM ./{model}", f'TEMPLATE """{template.text}"""']
    lines += [f'SYSTEM """{template.system}"""'] * bool(template.system)
    lines += [f'PARAMETER stop """{stop}"""' for stop in stops if _is_quotable(stop)]
    lines += [f"PARAMETER {name} {value:g}" for name, value in parameters.items()]
    return "\n".join(lines) + "\n"


def _frame(prompter: Prompter, opening: list[Message], added_bos: str) -> _Frame | None:
    def between(turns: int) -> list[str]:
        roles = ["user", "assistant"] * 3
        marked = [{"role": r, "content": m} for r, m in zip(roles, _MARKS[:turns], strict=False)]
        text = prompter.ask(of_messages([*opening, *marked])).text
        pieces = re.split(f"({'|'.join(_MARKS)})", text)
        if tuple(pieces[1::2]) != _MARKS[:turns]:
            raise BadRow("a turn is left out, repeated or changed")
        return [pieces[0].removeprefix(added_bos), *pieces[2::2]]

    try:
        (only, end), middle, long = between(1), between(3), between(5)
    except BadRow:
        return None
    frame = _Frame(only, long[0], long[1], long[2], long[4], end)
    expected = [frame.first, frame.answer, frame.last_question, frame.end]
    return frame if middle == expected and (long[3], long[5]) == (frame.answer, end) else None


def _loop(frame: _Frame) -> str:
    def either(last: str, otherwise: str) -> str:
        if last == otherwise:
            return _go(last)
        is_last = "eq (len (slice $.Messages $i)) 1"
        return f"{{{{ if {is_last} }}}}{_go(last)}{{{{ else }}}}{_go(otherwise)}{{{{ end }}}}"

    return "\n".join(
        [
            '{{- $before := "" }}',
            '{{- range $i, $m := .Messages }}{{ if ne .Role "system" }}',
            f'  {{{{- if eq $before "" }}}}{either(frame.only, frame.first)}',
            f'  {{{{- else if eq .Role "assistant" }}}}{_go(frame.answer)}',
            f"  {{{{- else }}}}{either(frame.last_question, frame.question)}{{{{ end }}}}",
            "  {{- .Content }}{{ $before = .Role }}",
            "{{- end }}{{ end }}",
            f'{{{{- if ne $before "assistant" }}}}{_go(frame.end)}{{{{ end }}}}',
        ]
    )


def _go(text: str) -> str:
    """Whatever the text holds, it stays text for Go and for the Modelfile."""

    def literal(piece: str) -> str:
        escaped = json.dumps(piece, ensure_ascii=False)[1:-1].replace('\\"', "\\x22")
        spelt = "".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in escaped)
        return f'{{{{ "{spelt}" }}}}' if piece else ""

    return "{{ $.System }}".join(map(literal, text.split(_SYSTEM)))


def _default_system(plain: _Frame, prompted: _Frame) -> str | None:
    """The text that makes the one of the other. Without it, the template has the default too."""
    before, _, after = prompted.only.partition(_SYSTEM)
    text = plain.only.removeprefix(before).removesuffix(after)
    is_default = [piece.replace(_SYSTEM, text) for piece in prompted] == list(plain)
    return text if is_default and text and _is_quotable(text) else None


def _is_quotable(text: str) -> bool:
    return '""' not in text and not text.endswith('"') and text.replace("\n", "").isprintable()
