"""What a config that says nothing gets: whole rows, unseen held-out rows, and a rate that suits."""

import json
import random
from pathlib import Path

import pytest

from launcher.config.loading import load
from launcher.data.cache import Prepared
from tests import tiny
from tests.tasks import cases

LONG = {"prompt": "Prove it.", "completion": "step " * 300 + "QED"}


@pytest.fixture
def check(project, command):
    """The plan for these rows, or the refusal."""

    def run(records, *overrides, code=0):
        tiny.write_jsonl(project / "train.jsonl", records)
        exit_code, out, _ = command("check", "run.yaml", "--json", *overrides)
        assert exit_code == code, out
        return "\n".join(json.loads(out)["errors"]) if code else json.loads(out)

    return run


@pytest.fixture
def splits(project, command):
    """The rows that are trained on, and those that are held out."""

    def run(records, *overrides):
        tiny.write_jsonl(project / "train.jsonl", records)
        code, out, _ = command("prepare", "run.yaml", "--json", *overrides)
        assert code == 0, out
        data = Prepared(Path(json.loads(out)["cache"]))
        return [[records[n - 1] for n in split.rows["line"]] for split in (data.train, data.eval)]

    return run


def test_long_answer_is_trained_to_its_end(check):
    plan = check([LONG])
    assert plan["longest"] > 1500 and (plan["truncated"], plan["warnings"]) == (0, [])
    assert [piece["text"] for piece in plan["example"] if piece["trained"]] == [
        LONG["completion"] + "<|im_end|>"
    ]
    assert check([LONG], "data.max_length=1024")["truncated"] == 1


def test_row_past_the_models_positions_is_refused_with_the_choices(check):
    records = [LONG, LONG | {"completion": "step " * 500}]
    said = check(records, code=2)
    assert "train.jsonl:2" in said and "only 2,048 positions" in said and "data.long_rows" in said
    assert check(records, "data.long_rows=drop")["dropped"] == 1
    assert check(records, "data.long_rows=truncate")["longest"] == 2048


def test_row_that_no_plan_fits_into_memory_is_refused_with_a_length_that_does(check, monkeypatch):
    from types import SimpleNamespace

    from launcher.checks import tokenized
    from launcher.sizing import memory

    monkeypatch.setattr(memory, "_CPU_RUNTIME", 0)
    monkeypatch.setattr(tokenized.psutil, "virtual_memory", lambda: SimpleNamespace(total=2**22))
    said = check([*tiny.rows(3), LONG], "train.batch_size=1", code=2)
    assert "train.jsonl:4 has 1,5" in said and "With data.max_length: 512" in said
    assert check([LONG], "data.max_length=1600")["truncated"] == 0


def test_limit_never_leaves_a_pair_with_equal_sides(check):
    late = {"prompt": "Go.", "chosen": "step " * 300 + "yes", "rejected": "step " * 300 + "no"}
    records = [*cases.preferences(3), late]
    assert check(records, "task.type=dpo")["examples"] == 4
    plan = check(records, "task.type=dpo", "data.max_length=1024")
    assert (plan["examples"], plan["dropped"], plan["truncated"]) == (3, 1, 0)
    assert "differ only beyond" in plan["warnings"][0]


def test_with_train_on_prompt_a_long_prompt_is_cut_and_not_dropped(check):
    row = {"prompt": "word " * 50, "completion": "yes"}
    plan = check([row], "data.max_length=100", "data.train_on_prompt=true")
    assert (plan["examples"], plan["truncated"], plan["trained_tokens"]) == (1, 1, 99)


@pytest.mark.parametrize("size", [0.2, 20])
def test_no_prompt_is_in_both_splits_whatever_its_answer_case_or_space(splits, size):
    spellings = ("What is {}?", "what is {}?", " WHAT IS {}?\n", "What is {}?")
    records = [
        {"prompt": prompt.format(n), "completion": f"It is {n}." + "\n" * k}
        for n in range(60)
        for k, prompt in enumerate(spellings)
    ]

    def shared(*overrides):
        both = splits(records, f"data.eval_size={size}", *overrides)
        train, held_out = ({row["prompt"].strip().lower() for row in split} for split in both)
        assert len(both[1]) >= 20
        return train & held_out

    assert not shared()
    assert shared("data.split_by=row")


def test_conversations_are_split_by_their_first_question_and_not_by_a_greeting(splits):
    def talk(*texts):
        roles = ("user", "assistant")
        return {"messages": [{"role": roles[n % 2], "content": t} for n, t in enumerate(texts)]}

    greeted = [talk("Hi there", "Hello!", f"Tell me about {n}", "Gladly.") for n in range(100)]
    assert len(splits(greeted, "data.eval_size=10")[1]) == 10
    branches = [
        talk(f"Tell me all about {n}", "So.", more, "So.") for n in range(50) for more in "ab"
    ]
    both = splits(branches, "data.eval_size=0.3")
    train, held_out = ({row["messages"][0]["content"] for row in split} for split in both)
    assert not train & held_out


def test_one_prompt_for_all_rows_is_refused_with_the_key_that_splits_them(check):
    poems = [{"prompt": "Write a poem.", "completion": f"Verse {n}"} for n in range(30)]
    assert "data.split_by: row" in check(poems, "data.eval_size=5", code=2)
    assert check(poems, "data.eval_size=5", "data.split_by=row")["eval_examples"] == 5


def test_rows_of_data_eval_are_left_out_of_training(check, project):
    records = tiny.rows(20)
    again = [{"prompt": row["prompt"].upper(), "completion": "Other."} for row in records[:5]]
    tiny.write_jsonl(project / "eval.jsonl", again)
    plan = check(records, "data.eval=eval.jsonl")
    assert (plan["examples"], plan["also_held_out"], plan["eval_examples"]) == (15, 5, 5)
    kept = check(records, "data.eval=eval.jsonl", "data.train_on_eval=true")
    assert kept["examples"] == 20 and "look better" in kept["warnings"][0]
    assert "none is left" in check(records, "data.eval=train.jsonl", code=2)


@pytest.mark.parametrize(
    ("overrides", "rate"),
    [
        ([], 2e-4),
        (["task.type=dpo", "train.steps=3"], 1e-5),
        (["task.type=embedding"], 1e-4),
        (["adapter.type=none"], 2e-5),
        (["adapter.type=none", "task.type=dpo"], 1e-6),
        (["task.type=dpo", "train.learning_rate=2e-4"], 2e-4),
    ],
)
def test_each_task_has_its_own_rate(project, overrides, rate):
    assert load(project / "run.yaml", overrides).config.train.learning_rate == rate


def test_full_fine_tuning_has_no_warning_about_its_own_default(check):
    assert check(tiny.rows(20), "adapter.type=none")["warnings"] == []


@pytest.fixture(scope="module")
def latin(tmp_path_factory):
    """An encoder whose WordPiece tokenizer knows only Latin letters and digits."""
    from transformers import BertTokenizer

    folder = tiny.encoder(tmp_path_factory.mktemp("latin"))
    letters = list("abcdefghijklmnopqrstuvwxyz0123456789:")
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{c}" for c in letters)]
    BertTokenizer(vocab={token: n for n, token in enumerate(tokens)}).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("task", ["embedding", "reranker"])
@pytest.mark.parametrize("letters", ["กขคงจฉชซ", "ሀለሐመሠረሰሸ"])
def test_text_that_the_tokenizer_cannot_read_is_refused(check, project, latin, task, letters):
    draw, readable = random.Random(0), cases.queries(30)

    def text():
        return "".join(draw.choices(letters, k=12)) + " 7"

    foreign = [{"query": text(), "pos": [text()], "neg": [text()]} for _ in range(10)]
    tiny.write_jsonl(project / "eval.jsonl", foreign)
    model = [f"model.name={latin}", f"task.type={task}", "task.query_instruction=query: "]
    assert "data.train: the model's tokenizer cannot read" in check(foreign, *model, code=2)
    assert "data.eval: the model's" in check(readable, *model, "data.eval=eval.jsonl", code=2)
    warnings = check(readable + foreign, *model)["warnings"]
    assert any("knows less than half: 10," in warning for warning in warnings)


def test_batches_without_a_negative_are_refused(check):
    pairs = [{"anchor": f"query {n // 4}", "positive": f"passage {n}"} for n in range(17)]
    task = ["task.type=embedding", "train.batch_size=4"]
    assert check(pairs, *task)["examples"] == 17
    assert "data.shuffle: true" in check(pairs, *task, "data.shuffle=false", code=2)
    assert "hold no negative" in check(pairs[:4], *task, code=2)
    assert "hold no negative" in check([row | {"positive": "one"} for row in pairs], *task, code=2)
    assert "train.jsonl:1: the row has no negative" in check(
        pairs, *task, "train.batch_size=1", code=2
    )
