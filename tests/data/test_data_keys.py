"""`max_rows`, `system_prompt`, templates by name, and documents that are split."""

import numpy as np
import pytest
from tokenizers import processors
from transformers import AutoTokenizer

from launcher.config.data import TEMPLATES
from launcher.config.loading import load
from launcher.config.schema import Config
from launcher.data import sources
from launcher.errors import InputError
from tests import tiny
from tests.data import trl_templates

SYSTEM = {"role": "system", "content": "Be brief."}
TURNS = [
    {"role": role, "content": text}
    for role, text in zip(["user", "assistant"] * 2, ["Q1", "A1", "Q2", "A2"], strict=True)
]
ENDS = ["<|eot_id|>", "<end_of_turn>", "<|end|>"]


def with_bos(*tokens, template=tiny.CHATML):
    tokenizer = tiny.tokenizer(template)
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    tokenizer.add_tokens(list(tokens), special_tokens=True)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", tokenizer.bos_token_id)]
    )
    return tokenizer


def saved(prepared):
    return AutoTokenizer.from_pretrained(prepared.tokenizer_folder)


def origins(examples):
    return [examples.origin(i).rpartition("/")[2] for i in range(len(examples))]


def test_max_rows_takes_the_start_of_each_source_and_opens_no_later_file(bench):
    rows = tiny.rows(20)
    for number, content in enumerate([rows[:2], rows[2:8], b"\xff\xfe broken"]):
        bench.file(content, f"parts/{number}.jsonl")
    train = [
        str(bench.folder / "parts/*.jsonl"),
        {"path": bench.file(rows[8:16], "b.jsonl"), "split": "train[4:]"},
    ]
    prepared = bench.prepare(train, eval=bench.file(rows[16:], "e.jsonl"), max_rows=3)
    assert origins(prepared.train) == [
        *("0.jsonl:1", "0.jsonl:2", "1.jsonl:1", "b.jsonl:5", "b.jsonl:6", "b.jsonl:7")
    ]
    assert origins(prepared.eval) == ["e.jsonl:1", "e.jsonl:2", "e.jsonl:3"]


def test_max_rows_equals_a_file_of_those_rows_with_the_same_split(bench):
    rows = tiny.rows(40)
    cut = bench.prepare(bench.file([*rows, {"bad": 1}]), max_rows=30, eval_size=5)
    short = bench.prepare(bench.file(rows[:30]), eval_size=5)
    assert np.array_equal(cut.train.rows, short.train.rows)
    assert np.array_equal(cut.eval.rows, short.eval.rows)


def test_max_rows_keeps_every_federated_client(bench):
    for number in range(3):
        bench.file(tiny.rows(5, number), f"clients/c{number}.jsonl")
    config = Config(
        output=bench.folder / "run",
        model={"name": "tiny"},
        data={"train": str(bench.folder / "clients"), "max_rows": 2},
        federated={"rounds": 1},
    )
    assert [file.rows for file in sources.locate(config).files] == [(0, 2)] * 3


def test_a_key_enters_the_cache_key_only_by_its_effect(bench):
    bench.use(tiny.tokenizer())
    file = bench.file(tiny.rows(5))
    settings = [
        *({}, {"max_rows": 4}, {"system_prompt": "a"}, {"system_prompt": "b"}),
        *({"template": "chatml"}, {"template": "phi4"}, {"long_rows": "split"}),
    ]
    keys = [bench.pin(file, **one)[2].cache for one in settings]
    assert len(set(keys)) == len(keys)
    assert bench.pin(file, max_rows=5)[2].cache == keys[0]


@pytest.mark.parametrize("template", ["qwen2_5", "gemma"])
def test_the_saved_template_gives_the_system_prompt_of_training(bench, template):
    text = 'Say "{{ 7 * 7 }}" {% raw %} it\'s \\n\né 🙂.'
    bench.use(with_bos(*ENDS, template=trl_templates.source(template)))
    given = [TURNS[:2], [SYSTEM, *TURNS[:2]], [SYSTEM | {"content": ""}, *TURNS[:2]]]
    prepared = bench.prepare(bench.file([{"messages": one} for one in given]), system_prompt=text)
    tokenizer = saved(prepared)
    for number, messages in enumerate(given):
        ids, trained = prepared.train[number]
        prompt = tokenizer.decode(ids[: trained.argmax()])
        assert (text in prompt, "Be brief." in prompt) == (number != 1, number == 1)
        assert prompt == tokenizer.apply_chat_template(
            messages[:-1], add_generation_prompt=True, tokenize=False
        )


def test_both_answers_of_a_pair_get_the_system_prompt_and_the_split_stays(bench):
    file = bench.file([{"prompt": f"Q{n}", "chosen": "a", "rejected": "b"} for n in range(30)])
    prepared = bench.prepare(file, task="dpo", system_prompt="Be brief.", eval_size=0.3)
    texts = [saved(prepared).decode(part.ids) for part in prepared.eval.parts(0)]
    assert [text.startswith("<|im_start|>system\nBe brief.") for text in texts] == [True, True]
    assert origins(prepared.eval) == origins(bench.prepare(file, task="dpo", eval_size=0.3).eval)


REAL = {
    "chatml": "smollm2",
    "gemma": "gemma3",
    "llama3": "llama3",
    "mistral_v1": "mistral",
    "phi3": "phi3_5",
    "phi4": "phi4",
}
WRITTEN = {
    "alpaca": "<s>Be brief.\n\n### Instruction:\nQ1\n\n### Response:\nA1</s>"
    "\n\n### Instruction:\nQ2\n\n### Response:\nA2</s>",
    "llama2": "<s>[INST] <<SYS>>\nBe brief.\n<</SYS>>\n\nQ1 [/INST] A1 </s>"
    "<s>[INST] Q2 [/INST] A2 </s>",
    "mistral": "<s>[INST] Be brief.\n\nQ1[/INST] A1</s>[INST] Q2[/INST] A2</s>",
    "vicuna": "<s>Be brief. USER: Q1 ASSISTANT: A1</s>USER: Q2 ASSISTANT: A2</s>",
    "zephyr": "<s><|system|>\nBe brief.</s>\n<|user|>\nQ1</s>\n<|assistant|>\nA1</s>\n"
    "<|user|>\nQ2</s>\n<|assistant|>\nA2</s>\n",
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_named_template_renders_like_the_real_one(bench, name):
    bench.use(tokenizer := with_bos(*ENDS))
    messages = [SYSTEM, *TURNS]
    call = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    calling = [
        *(TURNS[0], {"role": "assistant", "tool_calls": [call]}),
        *({"role": "tool", "content": "Rain"}, TURNS[1], SYSTEM, *TURNS[2:]),
    ]
    file = bench.file([{"messages": messages}, {"messages": calling}])
    prepared = bench.prepare(file, template=name)
    expected = WRITTEN.get(name) or "<s>" + tokenizer.apply_chat_template(
        messages, chat_template=trl_templates.source(REAL[name]), tokenize=False
    ).removeprefix("<s>")
    ids, trained = prepared.train[0]
    assert tokenizer.decode(ids) == expected
    assert saved(prepared).apply_chat_template(messages, tokenize=False) == expected
    stop = tokenizer.decode(prepared.stop_token_ids[:1])
    assert tokenizer.decode(ids[trained]).replace(" ", "") == f"A1{stop}A2{stop}"
    whole = tokenizer.decode(prepared.train[len(prepared.train) - 1][0])
    assert all(word in whole for word in ("Oslo", "Rain", "Be brief."))


@pytest.mark.parametrize("added", [False, True])
def test_turns_end_in_one_token_where_the_tokenizer_lacks_the_templates(bench, added):
    bench.use(with_bos())
    bench.new_tokens = ["<|eot_id|>"] * added
    prepared = bench.prepare(bench.file([{"messages": TURNS}]), template="llama3")
    tokenizer, (ids, trained) = saved(prepared), prepared.train[0]
    end = "<|eot_id|>" if added else "</s>"
    assert tokenizer.convert_ids_to_tokens(ids[trained]) == ["A", "1", end, "A", "2", end]
    assert tokenizer.convert_ids_to_tokens(prepared.stop_token_ids) == [end]
    assert tokenizer.apply_chat_template(TURNS, tokenize=False) == tokenizer.decode(ids)


@pytest.mark.parametrize("bos", [False, True])
def test_a_split_document_trains_each_token_once_on_one_side(bench, bos):
    bench.use(tokenizer := with_bos() if bos else tiny.tokenizer())
    texts = ["".join(chr(97 + (n * i) % 26) for i in range(n)) for n in range(1, 50)]
    file = bench.file([{"text": text} for text in texts])
    prepared = bench.prepare(file, max_length=8, long_rows="split", eval_size=10)
    learnt, lines = {}, []
    for examples in (prepared.train, prepared.eval):
        lines.append(set(examples.rows["line"].tolist()))
        for i, line in enumerate(examples.rows["line"].tolist()):
            ids, trained = examples[i]
            own = learnt.setdefault(line, [int(ids[0])])
            assert len(ids) <= 8
            assert ids[0] == (tokenizer.bos_token_id if bos else own[-1])
            own += ids[trained].tolist()
    assert [learnt[line] for line in range(1, 50)] == [
        [*tokenizer.encode(text), tokenizer.eos_token_id] for text in texts
    ]
    assert (len(lines[0]), len(lines[1])) == (39, 10)


def test_conversations_are_not_split(bench):
    chat = {"prompt": "Q" * 90, "completion": "A"}
    with pytest.raises(InputError, match=r"without its prompt.*all conversations"):
        bench.check(bench.file([chat]), long_rows="split")
    with pytest.raises(InputError, match=r"jsonl:2: the conversation has 1\d\d tokens"):
        bench.prepare(bench.file([{"text": "a" * 99}, chat]), long_rows="split", max_length=64)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        (["task.type=dpo", "data.long_rows=split"], "split is for rows of plain text"),
        (["task.type=embedding", "data.system_prompt=Hi"], "Set task.query_instruction"),
        (['data.system_prompt=" "'], "is empty"),
    ],
)
def test_a_key_that_would_do_nothing_is_refused(tmp_path, settings, said):
    (path := tmp_path / "run.yaml").write_text("{output: o, model: {name: m}, data: {train: d}}")
    with pytest.raises(InputError, match=said):
        load(path, settings)
