"""How a template writes a turn's reasoning, and what its prompt has already written of it."""

import re
from dataclasses import dataclass

from launcher.data.probes import ANSWER, QUESTION, TOOLS, Probe, between, call, shared
from launcher.data.turns import Message

KEYS = ("reasoning_content", "reasoning", "thinking")
_EMPTY_BLOCK = re.compile(r"\A\s*(<think>)?\s*</think>\s*")
_THOUGHT = dict.fromkeys(KEYS, "ThoughtMark")


def think_block(message: Message, bare: bool) -> tuple[str, str, str, str]:
    """An answer's opening tag, reasoning, closing tag and the rest, which join to give it again.

    With `bare`, the opening tag may be missing, as it is where a prompt has written it. A turn
    that has its reasoning under a key then only quotes the closing one.
    """
    content = message["content"]
    before, closing, answer = content.partition("</think>")
    space, opening, thought = before.partition("<think>")
    if closing and opening and not space.strip():
        return space + opening, thought, closing, answer
    if closing and bare and not opening and not message.get(KEYS[0]):
        return "", before, closing, answer
    return "", "", "", content


def quotes_closing_tag(message: Message) -> bool:
    """Reasoning ends with the tag right after its text, or on a line of its own."""
    opening, thought, closing, _ = think_block(message, bare=True)
    return bool(closing and not opening and re.search(r"""(\S +|[`'"(])\Z""", thought))


@dataclass(frozen=True)
class Style:
    """Under one choice of the template's options."""

    header: str
    """What lies between a question and its answer, in a prompt as in a whole conversation."""
    prefill: str
    """What a prompt ends with that a turn without reasoning does not start with."""
    lead: str
    """What that turn has in its place."""
    opening: str
    closing: str
    native: bool
    """Whether the template reads reasoning from a key, and these two are its own."""
    reads_block: bool
    """Whether it takes a think block in the content for reasoning too."""

    def is_open(self, prompt: str) -> bool:
        """Whether the model starts to write in the middle of its reasoning."""
        return prompt.rstrip().endswith(self.opening.strip())

    def is_closed(self, prompt: str) -> bool:
        """Whether the prompt leaves the model no room to reason."""
        filled = bool(self.prefill.strip()) and prompt.endswith(self.prefill)
        return (filled or prompt.rstrip().endswith("</think>")) and not self.is_open(prompt)

    def completion(self, prompt: str, thought: str, body: str) -> str:
        """What the model writes after `prompt`. `body` is the turn without its reasoning."""
        body = _EMPTY_BLOCK.sub("", body)
        if self.is_open(prompt):
            return (thought + self.closing if thought else self.closing.lstrip("\n")) + body
        return self.opening + thought + self.closing + body.lstrip(" ") if thought else body

    def fit(self, message: Message) -> Message:
        """With the turn's reasoning where this template looks for it."""
        thoughts = [message[key] for key in KEYS if message.get(key, "").strip()]
        opening, block, _, answer = think_block(message, bare=False)
        if opening and (thoughts or (self.native and not self.reads_block)):
            thoughts += [block.strip()] * bool(block.strip())
            message = message | {"content": answer.lstrip()}
        if not thoughts:
            return message
        distinct = {thought.strip(): thought for thought in thoughts}
        return message | dict.fromkeys(KEYS, "\n\n".join(distinct.values()))


def learn(probe: Probe) -> Style:
    def turn(message: Message, before: str, after: str = "QuestionMark") -> str:
        tools = TOOLS if "tool_calls" in message else None
        return between(probe([QUESTION, message], tools), after, before)

    prompt = between(probe([QUESTION], prompt=True), "QuestionMark")
    plain = turn(ANSWER, "AnswerMark")
    common = shared(prompt, plain)
    prefill, lead = prompt[len(common) :], plain[len(common) :]
    if lead.strip() and prefill.endswith(lead):  # The prompt has more before the header only.
        common, prefill, lead = plain, "", ""
    # Some templates write reasoning only before a call.
    for message, mark in ((ANSWER, "AnswerMark"), (call("x"), "call_mark")):
        if before := turn(message | _THOUGHT, "ThoughtMark"):
            header = shared(common, before).partition("<think>")[0]
            body = _EMPTY_BLOCK.sub("", turn(message, mark).removeprefix(header))
            closing = turn(message | _THOUGHT, mark, "ThoughtMark").removesuffix(body)
            opening = before[len(header) :]
            block = probe([QUESTION, ANSWER | {"content": "<think>ThoughtMark</think>AnswerMark"}])
            kept = "ThoughtMark" in block and between(block, "QuestionMark").count("</think>") == 1
            reads_block = kept and "</think>" in closing
            opening = opening if opening.strip() else "<think>\n"
            return Style(common, prefill, lead, opening, closing, True, reads_block)
    tag = re.search(r"<([\w:]*th(?:ink|ought)\w*)>\s*\Z", prompt)
    name = tag[1] if tag else "think"
    return Style(common, prefill, lead, f"<{name}>\n", f"\n</{name}>\n\n", False, False)
