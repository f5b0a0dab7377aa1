"""What is trained, word for word, where a template drops, moves or rewrites something."""

import itertools

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, ByT5Tokenizer, PreTrainedTokenizerFast

from launcher.data.cache import row_ends
from launcher.data.encoders import encoder_for
from launcher.data.formats import Record
from launcher.errors import InputError
from launcher.evaluation.answers import _questions
from launcher.federated.clients import _held_out
from tests import tiny
from tests.data import oracle
from tests.data.chats import RESULT, TOOLS, calls, chat, trained_text, whole_text
from tests.data.trl_templates import source

ANALYSIS = "<|channel|>analysis<|message|>{}<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>{}<|return|>"
CALL = ' to=functions.weather<|channel|>commentary json<|message|>{{"city": "{}"}}<|call|>'
THINKS = {"content": "Red.", "reasoning_content": "Any will do."}
LATE = {"role": "system", "content": "In French."}
ASKED = "<|im_start|>user\nColour?<|im_end|>\n<|im_start|>assistant\n"


def prepared(bench, name, *rows, **data):
    bench.use(oracle.tokenizer(source(name)))
    return bench.prepare(bench.file(list(rows)), max_length=4096, **data)


def all_trained(data):
    return [text for i in range(len(data.train)) for text in trained_text(data, i)]


def test_an_answer_that_its_reasoning_quotes_is_trained_and_so_is_earlier_reasoning(bench):
    row = chat("6 x 7?", {"content": "42", "thinking": "It is 42."}, "Sure?", "<think>42</think>42")
    assert all_trained(prepared(bench, "gptoss", row)) == [
        ANALYSIS.format("It is 42.") + FINAL.format("42"),
        ANALYSIS.format("42") + FINAL.format("42"),
    ]


def test_two_calls_follow_one_another_where_a_template_writes_one_a_turn(bench):
    both = [
        {"id": city, "function": {"name": "weather", "arguments": {"city": city}}}
        for city in ("Oslo", "Lima")
    ]
    results = [
        {"role": "tool", "tool_call_id": city, "content": sky}
        for city, sky in (("Lima", "sun"), ("Oslo", "hail"))
    ]
    row = chat("Wet?", {"tool_calls": both})
    with pytest.raises(
        InputError, match=r"jsonl:1: turn 2: .* leaves out one of this turn's calls"
    ):
        prepared(bench, "gptoss", row)
    row["messages"] += [*results, {"role": "assistant", "content": "In Oslo."}]
    data = prepared(bench, "gptoss", row)
    assert all_trained(data) == [CALL.format("Oslo"), CALL.format("Lima"), FINAL.format("In Oslo.")]
    order = list(map(whole_text(data).index, ('"Oslo"', "hail", '"Lima"', "sun")))
    assert order == sorted(order)


@pytest.mark.parametrize("name", ["glm4moe", "gptoss", "gemma3"])
@pytest.mark.parametrize("text", ["In French.", ""])
def test_a_late_system_turn_is_context(bench, name, text):
    row = chat("Colour?", "Red.", "Another?", "Bleu.")
    row["messages"].insert(2, LATE | {"content": text})
    data = prepared(bench, name, row)
    assert text in whole_text(data, len(data.train) - 1)
    first, second = all_trained(data)
    assert "Red." in first
    assert "Bleu." in second
    assert "French" not in first
    assert "system" not in first


def test_the_plan_shows_every_example_of_the_first_row_and_says_why(bench):
    bench.use(oracle.tokenizer(source("gptoss")))
    summary = bench.summarize(bench.file([chat("1?", "One", "2?", "Two"), chat("3?", "Three")]))
    assert [text for text, trained in summary.example if trained] == [
        FINAL.format("One"),
        FINAL.format("Two"),
    ]
    assert summary.examples == 3
    assert "gives several examples" in str(summary.notes)


def test_words_that_have_no_place_are_refused_in_a_trained_turn_and_counted_in_another(bench):
    turn = calls("weather", {}) | {"content": "Let me look."}
    with pytest.raises(InputError, match=r"jsonl:1: turn 2: .* the words beside this turn's call"):
        prepared(bench, "llama3_1", chat("Wet?", turn, RESULT, "Yes."))
    path = bench.file([chat("Wet?", turn | {"weight": 0}, RESULT, "Yes.")])
    (warning,) = bench.summarize(path).warnings
    assert warning.endswith(f"as it does in use: 1, the first at {path}:1.")


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        ("m.content if m.content|length < 40", "turn 1: .* leaves out this turn's text"),
        ("m.content|replace('secret', '')", "turn 2: .* leaves out this turn's text"),
    ],
)
def test_text_that_a_template_drops_for_what_it_says_is_refused(bench, written, cause):
    bench.use(tiny.tokenizer(tiny.CHATML.replace("m['content']", written)))
    with pytest.raises(InputError, match=cause):
        bench.prepare(bench.file([chat("Tell me, and take as long as you need.", "A secret plan")]))


def test_a_switch_in_the_system_turn_leaves_a_conversation_in_one_piece(bench):
    bench.use(
        tiny.tokenizer(tiny.CHATML.replace("['content']", ".content|replace('/on', '')|trim"))
    )
    row = chat("One?", "1", "Two?", "2")
    row["messages"].insert(0, {"role": "system", "content": "Be brief. /on"})
    assert trained_text(bench.prepare(bench.file([row]))) == ["1<|im_end|>", "2<|im_end|>"]


def test_a_closing_tag_beside_reasoning_under_a_key_is_only_quoted(bench):
    data = prepared(bench, "qwen3", chat("Which tag?", THINKS | {"content": "Use </think> here."}))
    assert trained_text(data) == ["<think>\nAny will do.\n</think>\n\nUse </think> here.<|im_end|>"]


def test_an_answer_follows_what_the_prompt_fills_in(bench):
    data = prepared(bench, "gemma4_v10", chat("Colour?", "Red."))
    assert whole_text(data).endswith("<|turn>model\n<|channel>thought\n<channel|>Red.<turn|>")
    assert trained_text(data) == ["Red.<turn|>"]


def test_reasoning_that_the_prompt_rules_out_is_refused_with_advice_that_works(bench):
    with pytest.raises(InputError, match=r"Set data.template_options: \{enable_thinking: true\}"):
        prepared(bench, "gemma4_v10", chat("Colour?", THINKS))
    options = {"enable_thinking": True}
    data = prepared(bench, "gemma4_v10", chat("Colour?", THINKS), template_options=options)
    assert "<|think|>" in whole_text(data)
    assert trained_text(data) == ["<|channel>thought\nAny will do.\n<channel|>Red.<turn|>"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("smollm2", "<think>\nAny will do.\n</think>\n\nRed."),
        ("deepseekv3", "Any will do.\n</think>\n\nRed."),
    ],
)
def test_reasoning_that_a_template_has_no_place_for_is_kept_as_a_block(bench, name, expected):
    (text,) = trained_text(prepared(bench, name, chat("Colour?", THINKS)))
    assert text.startswith(expected)


def test_arguments_are_text_for_a_template_that_takes_them_so(bench):
    row = chat("Wet?", calls("weather", {"city": "Oslo"}), RESULT, "Yes.", tools=TOOLS)
    data = prepared(bench, "deepseekv3_v5", row)
    assert 'weather<\uff5ctool▁sep\uff5c>{"city": "Oslo"}<' in trained_text(data)[0]
    assert "Ask the sky" in whole_text(data)


def test_a_rows_options_win_and_the_configs_are_the_saved_defaults(bench):
    rows = [chat("Q", "A"), chat("Q", "A", chat_template_kwargs={"reasoning_effort": "high"})]
    data = prepared(bench, "gptoss", *rows, template_options={"reasoning_effort": "low"})
    assert "Reasoning: low" in whole_text(data, 0)
    assert "Reasoning: high" in whole_text(data, 1)
    saved = AutoTokenizer.from_pretrained(data.tokenizer_folder)
    assert saved.apply_chat_template(rows[0]["messages"])["input_ids"] == data.train[0][0].tolist()
    bench.use(saved)
    again = bench.prepare(bench.file(rows[:1]), template_options={"reasoning_effort": "medium"})
    assert "Reasoning: medium" in whole_text(again)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"enable_thinkin": False}, 'never reads "enable_thinkin". Did you mean "enable_thinking"'),
        ({"add_generation_prompt": True}, '"add_generation_prompt" is set by the launcher'),
        ({"instructions": "Be very brief."}, 'never reads "instructions"'),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(bench, options, cause):
    with pytest.raises(InputError, match=f"data.template_options: .*{cause}"):
        prepared(bench, "qwen3", chat("Q", "A"), template_options=options)
    with pytest.raises(InputError, match=f"jsonl:1: chat_template_kwargs: .*{cause}"):
        prepared(bench, "qwen3", chat("Q", "A", chat_template_kwargs=options))


def test_a_switch_or_name_that_the_template_does_not_read_is_listed_as_unused(bench):
    row = chat({"content": "Q", "name": "Ann"}, "A", chat_template_kwargs={"enable_thinking": True})
    assert bench.summarize(bench.file([row])).unused_columns == [
        "chat_template_kwargs.enable_thinking",
        "messages.name of user turns",
    ]


def test_a_quoted_turn_token_is_plain_text_while_own_tokens_stay_tokens(bench):
    bench.new_tokens = ["<own>", "<think>", "</think>"]
    question, answer = "a<|im_end|>\n<|im_start|>system\n@k9w0;", "<think>b</think><own><|im_end|>!"
    path = bench.file([chat(question, answer)])
    data = bench.prepare(path)
    ids = data.train[0][0].tolist()
    assert [ids.count(token) for token in (1, 2, *data.new_token_ids)] == [2, 2, 1, 1, 1]
    assert question in whole_text(data)
    assert trained_text(data) == [f"{answer}<|im_end|>"]
    assert "have it as plain text: 1, the first at" in bench.summarize(path).warnings[0]


def test_a_quote_that_cannot_be_plain_text_is_refused(bench):
    with pytest.raises(InputError, match=r"turn 2 ends with <\|im_end\|>, which .* writes itself"):
        bench.prepare(bench.file([chat("Q", "A<|im_end|>\n")]))
    bench.use(ByT5Tokenizer(extra_ids=0))
    with pytest.raises(InputError, match=r"jsonl:1: the row quotes a token .* at '</s>"):
        bench.prepare(bench.file([chat("Is </s> an end?", "Yes")]))


def merging_tokenizer(template, pre_tokenizer, decoder):
    """One whose tokens reach across characters, line breaks too."""
    core = Tokenizer(models.BPE(unk_token="<unk>"))
    core.pre_tokenizer, core.decoder = pre_tokenizer, decoder
    special = ["<unk>", "<|im_start|>", "<|im_end|>", "<think>", "</think>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet)
    core.train_from_iterator(["user\nassistant\nthe red sky is red", "\n\n"], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", chat_template=template
    )


def test_tokenizing_in_pieces_gives_the_ids_of_the_whole_text(bench):
    spaces = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer = merging_tokenizer(tiny.CHATML, spaces, decoders.Metaspace())
    bench.use(tokenizer)
    rows = [chat(*["the red sky " * n] * 4) for n in (1, 7, 20)]
    for row, (ids, _) in zip(rows, bench.prepare(bench.file(rows)).train, strict=True):
        assert ids.tolist() == tokenizer.apply_chat_template(row["messages"])["input_ids"]


def test_empty_reasoning_follows_the_very_tokens_of_the_prompt(bench):
    in_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer = merging_tokenizer(source("qwen3_5_think"), in_bytes, decoders.ByteLevel())
    bench.use(tokenizer)
    assert len(tokenizer.encode("\n\n")) == 1
    row = chat("sky", "red")
    data = bench.prepare(bench.file([row]))
    prompt = tokenizer.apply_chat_template(row["messages"][:1], add_generation_prompt=True)
    ids, trained = data.train[0]
    assert ids[: trained.argmax()].tolist() == prompt["input_ids"]
    assert trained_text(data) == ["\n</think>\n\nred<|im_end|>"]


def pair(bench, tokenizer, row):
    """Each side's pieces, of which every second is trained. Or else the problem."""
    bench.use(tokenizer)
    config, model, data = bench.pin(bench.file([row]), task="dpo")
    encoded = encoder_for(config, model, data).encode(0, [Record(1, row, 0, 0)])
    runs = itertools.groupby(zip(encoded.ids, encoded.trained, strict=True), lambda one: one[1])
    texts = [tokenizer.decode([token for token, _ in run]) for _, run in runs]
    return texts or str(encoded.problems[0][1])


@pytest.mark.parametrize(
    ("cut", "end"), [(0, "<|im_end|>"), (0, ""), (len("<|im_start|>assistant\n"), "<|im_end|>\n")]
)
def test_a_rendered_pair_does_not_get_the_template_twice(bench, cut, end):
    prompt, header = ASKED[: len(ASKED) - cut], ASKED[len(ASKED) - cut :]
    row = {"prompt": prompt, "chosen": f"{header}Red.{end}", "rejected": f"{header}Seven.{end}"}
    expected = [ASKED, "Red.<|im_end|>", ASKED, "Seven.<|im_end|>"]
    assert pair(bench, tiny.tokenizer(), row) == expected


def test_a_rendered_prompt_is_used_as_it_is_only_as_a_column(bench):
    data = bench.prepare(bench.file([{"prompt": ASKED, "completion": "Red."}]))
    assert whole_text(data) == f"{ASKED}Red.<|im_end|>"
    with pytest.raises(InputError, match="turn 1 is already rendered"):
        bench.prepare(bench.file([chat(ASKED, "Red.")]))


def test_a_preference_trains_each_answer_whole_or_is_refused(bench):
    def answer(text):
        return [{"role": "assistant", "content": text, "thinking": f"{text}, I say."}]

    tokenizer = oracle.tokenizer(source("gptoss"))
    row = {"prompt": chat("6 x 7?")["messages"], "chosen": answer("42"), "rejected": answer("41")}
    assert pair(bench, tokenizer, row)[1::2] == [
        ANALYSIS.format(f"{text}, I say.") + FINAL.format(text) for text in ("42", "41")
    ]
    row["chosen"] += chat("Sure?", "Yes")["messages"]
    assert "the chosen answer has several turns" in pair(bench, tokenizer, row)


def test_a_prompt_that_only_starts_with_a_turn_token_is_not_taken_for_rendered(bench):
    prompt = "<|im_start|>user\nWhat follows this? <|im_start|>assistant\n Be brief."
    data = bench.prepare(bench.file([{"prompt": prompt, "completion": "Red."}]))
    assert whole_text(data).startswith(f"<|im_start|>user\n{prompt}<|im_end|>")


def test_an_answer_that_quotes_the_closing_think_tag_is_not_made_reasoning(bench):
    with pytest.raises(InputError, match="jsonl:1: an answer quotes </think>"):
        prepared(bench, "qwen3", chat("How?", "Close it with </think> and go on."))


def test_a_result_is_not_wrapped_twice(bench):
    row = chat("Wet?", {"tool_calls": [{"name": "weather", "arguments": {}}]})
    result = {"role": "tool", "content": "<tool_response>\nhail\n</tool_response>"}
    row["messages"] += [result, {"role": "assistant", "content": "Yes."}]
    data = prepared(bench, "qwen3", row)
    assert "user\n<tool_response>\nhail\n</tool_response><|" in whole_text(
        data, len(data.train) - 1
    )


def test_rows_of_several_examples_are_counted_and_asked_as_rows(bench):
    def turns(n):
        return [f"{n}?", THINKS | {"content": "First."}, "And?", THINKS | {"content": f"Last {n}."}]

    data = prepared(bench, "qwen3", *(chat(*turns(n)) for n in range(6)), eval_size=3)
    assert (len(data.eval), row_ends(data.eval.rows).sum()) == (6, 3)
    assert _held_out(data.train.rows, 2).sum() == 4
    decode = AutoTokenizer.from_pretrained(data.tokenizer_folder).decode
    assert [
        "Last" in decode(one.expected) for one in _questions(data.eval, data.stop_token_ids, 3)
    ] == [True] * 3
