"""Generated conversations, and what must hold of their tokens under any chat template.

The launcher finds turns by markers. This knows nothing of those: it decodes the finished examples,
counts words in what is trained, and asks transformers for each turn's prompt.
"""

import itertools
import json
import random
import re
from collections import Counter

from launcher.data.encoders import encoder_for
from launcher.data.formats import Record
from tests import tiny

STOPS = re.compile(
    r"</s>|</assistant>|<(end_of_turn|end_of_utterance|turn\||\|tool_response)>|<.end.of.sentence.>"
    r"|<\|(im_end|eot|eot_id|eom_id|end|return|call|user|observation|END_OF_TURN_TOKEN)\|>"
    r"|<\|content_model_end_sampling\|>"
)
"""The tokens at which the families' servers stop."""
_TOKEN = re.compile(
    r"<\|[\w▁]+\|?>|<\w+\|>|<\uff5c[\w▁]+\uff5c>|<\w+_of_\w+>|</?(?:think|assistant|user|system)>"
    r"|\[/?[A-Z_]{4,}\]"
)
_BUILT = ["<|user|>", "<|assistant|>", "<|system|>"]
_WORD = re.compile(r"kw\d+z")
_PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": n, "description": "What the tool is for", "parameters": _PARAMETERS},
    }
    for n in ("weather", "news")
]


def tokenizer(source):
    """One token per byte, and one for all that looks like a special token in the template."""
    made = tiny.tokenizer(source)
    made.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    made.add_tokens(sorted({*_TOKEN.findall(source), *_BUILT}), special_tokens=True)
    return made


def conversations(seed, count, switch):
    """Rows, each with the set of its unusual features. `switch` names the option for thinking."""
    draw = random.Random(seed)
    return [_conversation(draw, switch, ordinary=n % 4 == 0) for n in range(count)]


def _conversation(draw, switch, ordinary):
    numbers, calls, features = itertools.count(3), itertools.count(), set()

    def has(feature, chance):
        if not ordinary and draw.random() < chance:
            features.add(feature)
            return True
        return False

    def fresh():
        return f"{draw.choice(['', 'assistant ', 'Grüße ', 'a: '])}kw{next(numbers)}z"

    def text():
        return draw.choice([fresh(), fresh(), f"kw{draw.randrange(3)}z", f"{fresh()}\n\n{fresh()}"])

    def system():
        return [{"role": "system", "content": fresh()}] * has("late system", 0.12)

    def assistant(content, mentioned, **fields):
        turn = {"role": "assistant", "content": content, **fields}
        if thinks and has("reasoning", 0.7):
            thought = f"{text()}, so {mentioned} it is"
            key = draw.choice(["reasoning_content", "thinking", "reasoning", "content"])
            turn[key] = (
                f"<think>\n{thought}\n</think>\n\n{content}" if key == "content" else thought
            )
        return turn

    def call():
        arguments = draw.choice([{"city": text()}, {}, {"city": [text()], "days": 3}])
        function = {"name": draw.choice(["weather", "news"]), "arguments": arguments}
        return {"id": f"call{next(calls):05}", "type": "function", "function": function}

    thinks, uses_tools = draw.random() < 0.5, has("tools", 0.6)
    messages = [{"role": "system", "content": text()}] * (draw.random() < 0.4)
    for exchange in range(draw.randint(1, 3)):
        messages += system() if messages else []
        messages += [{"role": "user", "content": text()}, *system()]
        for _ in range(draw.randint(0, 2) * uses_tools):
            made = [call() for _ in range(1 + has("several calls", 0.3))]
            words = text() if has("words beside a call", 0.2) else ""
            messages.append(assistant(words, made[0]["function"]["name"], tool_calls=made))
            messages += [{"role": "tool", "tool_call_id": c["id"], "content": text()} for c in made]
        answer = text()
        messages.append(assistant(answer, answer))
        if not exchange and has("untrained turn", 0.1):
            messages[-1]["weight"] = 0
            messages += [{"role": "user", "content": text()}, assistant(answer, answer)]
    row = {"messages": messages} | ({"tools": TOOLS} if uses_tools else {})
    if switch and ("reasoning" in features or has("option", 0.3)):
        row["chat_template_kwargs"] = {switch: "reasoning" in features}
    return row, features


class Subject:
    """The launcher's encoder for one template."""

    def __init__(self, bench, source, **data):
        bench.use(tokenizer(source))
        self.encoder = encoder_for(*bench.pin(bench.file(tiny.rows(1)), max_length=10**5, **data))
        self.tokenizer = self.encoder.tokenizer

    def encode(self, row):
        return self.encoder.encode(0, [Record(line=1, value=row, size=0, done=0)])

    def turns(self, encoded):
        """The ids before and within each stretch that is trained."""
        start = 0
        for length in encoded.rows["length"].tolist():
            ids = encoded.ids[start : start + length].tolist()
            at = 0
            for trained, run in itertools.groupby(encoded.trained[start : start + length]):
                end = at + len(list(run))
                if trained:
                    yield ids[:at], ids[at:end]
                at = end
            start += length

    def verify(self, row, encoded):
        stops = self.encoder.stop_token_ids(encoded.report.kinds)
        saved, decode = self.encoder.template.source(encoded.report.kinds), self.tokenizer.decode
        found = []
        for prompt, turn in self.turns(encoded):
            assert [token in stops for token in turn].index(True) == len(turn) - 1, decode(turn)
            assert STOPS.fullmatch(decode(turn[-1:])), decode(turn)
            assert decode(turn).count("</think>") <= 1, decode(turn)
            found.append((decode(prompt), decode(turn)))
        everything = "".join(prompt + turn for prompt, turn in found)
        for message in row["messages"]:
            if message["role"] != "assistant":
                assert all(word in everything for word in _WORD.findall(message["content"]))

        assert all("What the tool is for" in prompt for prompt, _ in found if "tools" in row)

        def prompt_in_use(history):
            try:
                return self.tokenizer.apply_chat_template(
                    history,
                    tools=row.get("tools"),
                    chat_template=saved,
                    add_generation_prompt=True,
                    tokenize=False,
                    **row.get("chat_template_kwargs", {}),
                )
            except Exception:
                return None

        def agrees(messages):
            left = list(found)
            for i, message in enumerate(messages):
                if message["role"] == "assistant" and message.get("weight", 1):
                    prompt = prompt_in_use(messages[:i])
                    match = next((one for one in left if one[0] == prompt), None)
                    if not match or not _says(match[1], message):
                        return False
                    left.remove(match)
            return not left

        assert any(map(agrees, _spellings(row["messages"]))), (row, found)


def _says(trained, message):
    """Each word of the turn as often as it has it, so none of anyone else's."""
    names = Counter(call["function"]["name"] for call in message.get("tool_calls", []))
    said = Counter(_WORD.findall(json.dumps(message)))
    named = all(trained.count(name) >= count for name, count in names.items())
    return named and Counter(_WORD.findall(trained)) == said


def _spellings(messages):
    """The ways in which a client may have to send the same conversation."""
    changes = (_arguments_as_text, _one_call_a_turn, _block_as_field)
    for chosen in itertools.product((False, True), repeat=len(changes)):
        spelt = messages
        for change in itertools.compress(changes, chosen):
            spelt = list(change(spelt))
        yield spelt


def _arguments_as_text(messages):
    for message in json.loads(json.dumps(messages)):
        for call in message.get("tool_calls", []):
            arguments = call["function"]["arguments"]
            call["function"]["arguments"] = json.dumps(arguments, ensure_ascii=False)
        yield message


def _one_call_a_turn(messages):
    waiting = []
    for message in messages:
        if "tool_calls" in message:
            first, *waiting = message["tool_calls"]
            message = message | {"tool_calls": [first]}
        yield message
        if message["role"] == "tool" and waiting:
            yield {"role": "assistant", "content": "", "tool_calls": [waiting.pop(0)]}


def _block_as_field(messages):
    for message in messages:
        block = re.fullmatch(r"(?s)<think>\n(.*)\n</think>\n\n(.*)", message["content"])
        yield message | {"reasoning_content": block[1], "content": block[2]} if block else message
