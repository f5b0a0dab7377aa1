import pytest
from tokenizers import processors
from transformers import AutoTokenizer

from launcher.errors import InputError
from tests import tiny
from tests.data import reference
from tests.data.chats import RESULT, TOOLS, calls, chat, trained_text, whole_text

SYSTEM = {"role": "system", "content": "Be brief."}
ROWS = [
    {"instruction": "Translate.", "input": "Grüße 🙂", "output": " Greetings 🙂\n"},
    chat("Yes", "Yes", "Yes", "Yes", "assistant", "assistant"),
    {"messages": [SYSTEM, *chat("One?", "1", "Two?", "2", "Three?", "3")["messages"]]},
    chat("One?", "1", "Two?", "<think>b</think>2"),
    chat("Oslo?", calls("weather", '{"city": "Oslo"}'), RESULT, "Rain.", "Ta", "Bye", tools=TOOLS),
    chat(
        "Oslo?",
        calls("weather", {}),
        RESULT,
        "Rain.",
        "Rome?",
        calls("weather", {"city": "Rome"}),
        tools=TOOLS,
    ),
    chat("Oslo?", "I will look.", calls("weather", {}) | {"role": "assistant"}, tools=TOOLS),
]


@pytest.mark.parametrize("style", reference.STYLES)
def test_ids_and_masks_equal_those_of_transformers(bench, style):
    tokenizer = reference.dress(tiny.tokenizer(), style)
    bench.use(tokenizer)
    prepared = bench.prepare(bench.file(ROWS))
    reference.assert_matches(prepared.train, tokenizer, style, ROWS)
    stops = {
        "llama3": ["<|eot_id|>", "<|eom_id|>"],
        "gemma": ["<end_of_turn>"],
        "mistral": ["</s>"],
    }
    assert tokenizer.convert_ids_to_tokens(prepared.stop_token_ids) == stops.get(
        style, ["<|im_end|>"]
    )


@pytest.mark.parametrize("template", ["gemma", None])
def test_the_saved_tokenizer_alone_renders_rows_as_training_did(bench, template):
    bench.use(reference.dress(tiny.tokenizer(), template) if template else tiny.tokenizer(None))
    rows = [row for row in ROWS if "messages" in row]
    prepared = bench.prepare(bench.file(rows))
    saved = AutoTokenizer.from_pretrained(prepared.tokenizer_folder)
    for row, (ids, _) in zip(rows, prepared.train, strict=True):
        again = saved.apply_chat_template(row["messages"], tools=row.get("tools"))
        assert again["input_ids"] == ids.tolist()


def test_a_template_is_changed_only_for_data_that_needs_it_and_the_plan_says_so(bench):
    plain, with_tools = bench.file(ROWS[:3]), bench.file(ROWS)
    saved = AutoTokenizer.from_pretrained(bench.prepare(plain).tokenizer_folder)
    assert saved.chat_template == tiny.CHATML
    assert "JSON text" not in str(bench.summarize(plain).notes)
    assert "JSON text" in str(bench.summarize(with_tools).notes)


def test_each_call_has_exactly_its_own_arguments(bench):
    rows = [chat("Go", calls("a", {"x": "123", "y": None})), chat("Go", calls("b", {"z": 1}))]
    prepared = bench.prepare(bench.file(rows))
    assert trained_text(prepared, 0) + trained_text(prepared, 1) == [
        '{"name": "a", "arguments": {"x": "123", "y": null}}<|im_end|>',
        '{"name": "b", "arguments": {"z": 1}}<|im_end|>',
    ]


def test_a_turn_of_weight_zero_or_in_the_prompt_is_context_only(bench):
    row = chat("One?", {"content": "wrong", "weight": 0}, "Again?", {"content": "1", "weight": 1})
    split = {"prompt": chat("One?", "wrong", "Again?")["messages"], "completion": "1"}
    prepared = bench.prepare(bench.file([row, split]))
    assert trained_text(prepared, 0) == trained_text(prepared, 1) == ["1<|im_end|>"]
    assert "wrong" in whole_text(prepared)


def test_turns_that_a_template_joins_cannot_differ_in_weight(bench):
    bench.use(reference.dress(tiny.tokenizer(), "gemma"))
    row = chat("Oslo?", "I will look.", calls("weather", {}) | {"role": "assistant", "weight": 0})
    with pytest.raises(InputError, match="turns 2 and 3 are one turn"):
        bench.prepare(bench.file([row]))


def test_train_on_prompt_trains_every_token_that_has_one_before_it(bench):
    _, trained = bench.prepare(bench.file(ROWS[:1]), train_on_prompt=True).train[0]
    assert trained.tolist() == [False] + [True] * (len(trained) - 1)


@pytest.mark.parametrize(("own", "setting"), [(None, None), (tiny.CHATML, "alpaca")])
def test_the_alpaca_prompt_is_the_original_one(bench, own, setting):
    bench.use(tiny.tokenizer(own))
    rows = [{"instruction": "I", "context": text, "response": "R"} for text in ("C", "")]
    prepared = bench.prepare(bench.file(rows), template=setting)
    assert [whole_text(prepared, 0), whole_text(prepared, 1)] == [
        "Below is an instruction that describes a task, paired with an input that provides "
        "further context. Write a response that appropriately completes the request.\n\n"
        "### Instruction:\nI\n\n### Input:\nC\n\n### Response:\nR<|im_end|>",
        "Below is an instruction that describes a task. Write a response that appropriately "
        "completes the request.\n\n### Instruction:\nI\n\n### Response:\nR<|im_end|>",
    ]
    assert trained_text(prepared) == ["R<|im_end|>"]


@pytest.mark.parametrize("template", [None, "alpaca"])
def test_there_is_one_bos_when_template_and_tokenizer_both_add_it(bench, template):
    tokenizer = reference.dress(tiny.tokenizer(), "llama3")
    bos = tokenizer.bos_token_id
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", bos)]
    )
    bench.use(tokenizer)
    rows = [ROWS[0], {"text": "T"}, {"text": "<s>T<|im_end|>"}]
    train = bench.prepare(bench.file(rows), template=template).train
    assert [(ids[0], list(ids).count(bos)) for ids, _ in train] == [(bos, 1)] * 3
    assert train[1][1].tolist() == train[2][1].tolist() == [False, True, True]


@pytest.mark.parametrize("pad", [None, "<|im_end|>"])
def test_every_answers_eos_is_trained_whatever_the_pad_token(bench, pad):
    tokenizer = tiny.tokenizer()
    tokenizer.pad_token = pad
    bench.use(tokenizer)
    prepared = bench.prepare(bench.file([chat("One?", "1", "Two?", "2")]))
    assert trained_text(prepared) == ["1<|im_end|>", "2<|im_end|>"]


def test_a_template_without_an_end_still_teaches_stopping(bench):
    template = bench.file("{% for m in messages %}{{m.role}}: {{m.content}}\n{% endfor %}\n", "t")
    prepared = bench.prepare(bench.file([chat("One?", "1", "Two?", "2")]), template=template)
    assert (
        whole_text(prepared, 1) == "user: One?\nassistant: 1\nuser: Two?\nassistant: 2\n<|im_end|>"
    )
    assert trained_text(prepared, 0) + trained_text(prepared, 1) == [
        " 1\n<|im_end|>",
        " 2\n<|im_end|>",
    ]


def test_a_tool_result_is_not_trained_where_only_the_next_header_ends_a_turn(bench):
    bench.new_tokens = ["<user>", "<assistant>", "<tool>"]
    source = "{{tools}}{% for m in messages %}<{{m.role}}>{{m.content}}"
    source += "{% for c in m.tool_calls %}{{c.function.name}}"
    source += "({{c.function.arguments.values()|join}}){% endfor %}{% endfor %}"
    prepared = bench.prepare(bench.file(ROWS[4:5]), template=bench.file(source, "t"))
    assert trained_text(prepared) == ["weather(Oslo)<tool>", "Rain.<user>", "Bye<|im_end|>"]


def test_new_tokens_are_single_tokens_and_can_end_a_turn(bench):
    bench.new_tokens = ["<end>", "<|endoftext|>"]
    template = bench.file(tiny.CHATML.replace("<|im_end|>", "<end>"), "t.jinja")
    prepared = bench.prepare(bench.file([chat("One?", "1")]), template=template)
    assert prepared.new_token_ids == [tiny.VOCABULARY, 0]
    assert prepared.stop_token_ids == [tiny.VOCABULARY]
    assert prepared.vocabulary == tiny.VOCABULARY + 1
    assert prepared.train.label_counts.tolist() == [2]
    assert trained_text(prepared) == ["1<end>"]


def test_a_tokenizer_without_offsets_gets_the_same_mask(bench):
    from transformers import ByT5Tokenizer

    bench.use(ByT5Tokenizer(extra_ids=0))
    prepared = bench.prepare(bench.file([chat("One?", "ä", "Two?", "2")]))
    assert trained_text(prepared) == ["ä</s>", "2</s>"]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ messages }}\n{% endfor %}", "t.jinja:2: fails on"),
        ("### Question: {prompt}", "leaves out the user's or the assistant's text"),
        (reference.marked("gemma"), r"jsonl:1: .* rejects this conversation: Only user and"),
    ],
    ids=["syntax", "not jinja", "rejects"],
)
def test_a_template_that_cannot_render_the_rows_says_why(bench, source, expected):
    row = {"messages": chat("Hello?")["messages"] + chat("One?", "1")["messages"]}
    with pytest.raises(InputError, match=expected):
        bench.prepare(bench.file([row]), template=bench.file(source, "t.jinja"))
