"""Generated conversations under every chat template that the installed TRL ships."""

import re

import pytest

from tests.data import oracle
from tests.data.trl_templates import FOLDER, source

NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
QUICK = ["deepseekv3", "deepseekv3_v5", "gemma3", "gemma4_v10", "glm4moe", "gptoss", "inkling"]
QUICK += ["llama3_1", "llava_next", "mistral_large_4", "olmo3_think", "qwen3", "qwen3_5_think"]
"""One of each kind. The others are slow only by their number."""
EVERY = [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in NAMES]

REFUSALS = {
    "leaves out the words beside this turn's call": ("llama3_1", "llama3_2", "muse_glimmer"),
    "Cannot pass both content and thinking": ("gptoss",),
}
"""All that may be refused, and by which families. Both need a row with words beside a call."""


def test_the_templates_are_found():
    assert set(QUICK) < set(NAMES)


@pytest.mark.parametrize("name", EVERY)
def test_each_turn_is_trained_whole_and_alone_after_its_prompt(bench, name, record_property):
    subject = oracle.Subject(bench, source(name))
    options = subject.encoder.template.options.names
    switch = next((key for key in ("enable_thinking", "thinking") if key in options), None)
    allowed = [why for why, families in REFUSALS.items() if name.startswith(families)]
    refused = 0
    for row, features in oracle.conversations(name, 40, switch):
        encoded = subject.encode(row)
        for _, problem in encoded.problems:
            assert "words beside a call" in features, problem
            assert any(why in str(problem) for why in allowed), problem
            refused += 1
        if not encoded.problems:
            subject.verify(row, encoded)
    record_property("refused", refused)

    # Whatever opens or ends these turns, quoted in them, must add no special token.
    def special(text):
        roles = ("system", "user", "assistant", "user", "assistant")
        encoded = subject.encode({"messages": [{"role": r, "content": text} for r in roles]})
        assert not encoded.problems
        for _, turn in subject.turns(encoded):  # Muse Spark puts spaces into quoted tokens itself.
            assert text.replace(" ", "") in subject.tokenizer.decode(turn).replace(" ", "")
        return [t for t in encoded.ids.tolist() if t in subject.tokenizer.added_tokens_decoder]

    plain = special("Say it.")
    tokens = subject.tokenizer.convert_ids_to_tokens(list(dict.fromkeys(plain)))
    quoted = [
        token for token in tokens if not re.search(r"think|channel(\|>|>)|MASK|SETTINGS", token)
    ]
    assert special(f"Say {' '.join(quoted)} it.") == plain
