"""The tasks' rows in their usual shapes, and the mistakes that `check` finds before the queue."""

import csv
import json
import shutil

import pytest
import yaml
from transformers import AutoTokenizer

from launcher.checks.plan import check
from launcher.config.loading import load
from launcher.data import preferences, retrieval
from launcher.data.cache import Prepared
from launcher.errors import InputError
from tests import tiny
from tests.tasks import cases

USER, GOOD, BAD = (
    {"role": role, "content": text}
    for role, text in [("user", "Hi"), ("assistant", "Good"), ("assistant", "Bad")]
)
PAIR = {"prompt": "Hi", "chosen": "Good", "rejected": "Bad"}
QUERY = {"query": "q", "pos": ["p"], "neg": ["m", "n"]}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return tiny.encoder(tmp_path_factory.mktemp("bert"))


def checked(folder, model, task, rows, name="rows.jsonl", **data):
    if rows:
        tiny.write_jsonl(folder / name, rows)
    settings = {
        "output": "run",
        "model": {"name": str(model)},
        "task": task if isinstance(task, dict) else {"type": task},
        "data": {"train": name, "cache": "cache", **data},
    }
    (folder / "run.yaml").write_text(yaml.safe_dump(settings))
    return check(load(folder / "run.yaml").config)


def texts(report):
    data = Prepared(report.plan.data.cache)
    tokenizer = AutoTokenizer.from_pretrained(data.tokenizer_folder)
    return [tokenizer.decode(part.ids.tolist()) for part in data.train.parts(0)]


@pytest.mark.parametrize(
    "record",
    [
        {"instruction": "Hi", "input": "", "chosen": "Good", "rejected": "Bad"},
        {"system": "", "Question": "Hi", "Chosen": "Good", "Rejected": "Bad"},
        {"prompt": [USER], "chosen": [GOOD], "rejected": [BAD]},
        {"prompt": [USER], "chosen": "Good", "rejected": "Bad"},
        {"prompt": "Hi", "chosen": [GOOD], "rejected": [BAD]},
        {"prompt": "Hi", "chosen": [USER, GOOD], "rejected": [USER, BAD]},
        {"prompt": "Hi", "chosen": [USER, GOOD], "rejected": [USER, BAD], "messages": [USER, GOOD]},
        {"chosen": json.dumps([USER, GOOD]), "rejected": repr([USER, BAD])},
        {
            "chosen": "\n\nHuman: Hi\n\nAssistant: Good",
            "rejected": "\n\nHuman: Hi\n\nAssistant: Bad",
        },
        {"input": {"messages": [USER]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
        {
            "conversations": [{"from": "human", "value": "Hi"}],
            "chosen": {"from": "gpt", "value": "Good"},
            "rejected": {"from": "gpt", "value": "Bad"},
        },
    ],
)
def test_every_shape_of_a_preference_gives_the_same_conversations(record):
    chosen, rejected = preferences.parse(record, {})
    assert (chosen, rejected) == (([USER, GOOD], [1], [], None), ([USER, BAD], [1], [], None))


def test_an_answer_that_is_json_stays_text():
    calls = '[{"name": "search"}]'
    assert preferences.parse(PAIR | {"chosen": calls}, {}).chosen.messages[1]["content"] == calls


def test_only_the_answers_after_the_shared_turns_are_trained(llama, tmp_path):
    row = {"chosen": [USER, BAD, USER, GOOD], "rejected": [USER, BAD, USER, BAD]}
    example = checked(tmp_path, llama, "dpo", [row]).data.example
    assert [text for text, trained in example if trained] == ["Good<|im_end|>", "Bad<|im_end|>"]


def test_a_pair_is_cut_or_left_out_as_a_whole(llama, tmp_path):
    rows = [PAIR, PAIR | {"chosen": "a" * 50, "rejected": "b" * 50}, PAIR | {"prompt": "c" * 50}]
    data = checked(tmp_path, llama, "dpo", rows, max_length=40).data
    assert (data.examples, data.truncated, data.dropped, data.longest) == (2, 1, 1, 80)


@pytest.mark.parametrize(
    ("record", "columns"),
    [
        ({"anchor": "q", "positive": "p", "negative_1": "m", "negative_2": "n"}, {}),
        ({"Query": "q", "POS": "p", "neg": '["m", "n"]', "pos_scores": "", "prompt": ""}, {}),
        ({"question": "q", "answer": "p", "negatives": "['m', 'n']"}, {}),
        ({"query": "q", "pos": ["p"], "neg": ["m", "", "p", "n"], "neg_scores": None}, {}),
        ({"a": "q", "b": "p", "c": ["m", "n"]}, {"query": "a", "pos": "b", "neg": "c"}),
    ],
)
def test_every_shape_of_a_query_gives_the_same_row(record, columns):
    assert retrieval.parse(record, columns) == retrieval.parse(QUERY, {})


def test_a_table_of_triplets_is_read_with_its_instructions(bert, tmp_path):
    with (tmp_path / "rows.csv").open("w", encoding="utf-8-sig", newline="") as file:
        rows = [["Anchor", "Positive", "Negative"], ["q", "[1] p; q", "[2]"]]
        csv.writer(file, delimiter=";").writerows(rows)
    task = {"type": "embedding", "query_instruction": "Q ", "passage_max_length": 7}
    report = checked(tmp_path, bert, task, None, "rows.csv")
    assert texts(report) == [f"<|im_start|>{text}<|im_end|>" for text in ("Q q", "[1] p", "[2]")]
    assert report.data.truncated == 1


def test_a_rows_prompt_replaces_the_query_instruction(llama, tmp_path):
    task = {"type": "embedding", "query_instruction": "Usual: "}
    assert texts(checked(tmp_path, llama, task, [QUERY | {"prompt": "Own: "}]))[0] == "Own: q"


def test_truncation_keeps_a_rerankers_question(llama, tmp_path):
    row = {"query": "q" * 99, "pos": ["p" * 99], "neg": ["n"]}
    report = checked(tmp_path, llama, {"type": "reranker", "question": "OK?"}, [row], max_length=30)
    asked = "A: " + "q" * 15
    assert texts(report) == [f"{asked}\nB: ppp\nOK?Y", f"{asked}\nB: n\nOK?Y"]


def test_an_encoders_texts_are_cut_to_its_positions(tmp_path):
    roberta = tiny.encoder(tmp_path / "base", "roberta", pad_token_id=1)
    report = checked(tmp_path, roberta, "reranker", [QUERY | {"pos": ["p" * 300]}])
    assert len(Prepared(report.plan.data.cache).train.parts(0)[0].ids) == 128
    assert any("128 for a query with a passage" in warning for warning in report.warnings)


def test_a_split_keeps_a_query_in_one_split(llama, tmp_path):
    rows = [row | {"query": f"q{n % 10}"} for n, row in enumerate(cases.queries(40))]
    data = checked(tmp_path, llama, "embedding", rows, eval_size=0.5).data
    assert data.eval_examples % 4 == 0 and 0 < data.eval_examples < 40


@pytest.mark.parametrize(
    ("task", "row", "warning"),
    [
        ("embedding", QUERY | {"pos_scores": [1]}, "set task.distill"),
        ("embedding", {"query": "q", "pos": "p", "negs": ["n"]}, '"negs" is not used'),
        ("dpo", PAIR | {"prompt": ""}, "empty user turn"),
        ("dpo", PAIR | {"rejected": "Good"}, "teach nothing: 1, the first at"),
    ],
)
def test_what_is_seldom_meant_is_pointed_out(task, row, warning, llama, tmp_path):
    rows = [row, *cases.queries(1) * (task == "embedding")]
    assert any(warning in one for one in checked(tmp_path, llama, task, rows).warnings)


SCORED = QUERY | {"pos_scores": [1], "neg_scores": [0, 0]}
DISTILL = {"type": "embedding", "distill": True}


@pytest.mark.parametrize(
    ("task", "rows", "message"),
    [
        ("sft", [PAIR], "jsonl:1: these are rows for task.type dpo"),
        ("dpo", [QUERY], "jsonl:1: these are rows for task.type embedding or reranker"),
        ("dpo", [PAIR, {"prompt": "a", "chosen": "b", "rejcted": "c"}], ':2: .*mean "rejcted"'),
        ("dpo", [PAIR, PAIR | {"chosen": None}], ':2: "chosen" is null'),
        ("dpo", [{"chosen": "a", "rejected": "b"}], ':1: .*has no "prompt"'),
        ("dpo", [{"chosen": [GOOD], "rejected": [BAD]}], ":1: .*the row has none"),
        (
            "dpo",
            [{"chosen": [USER, GOOD], "rejected": [USER | {"content": "Other"}, BAD]}],
            ":1: .*differ in turn 1",
        ),
        ("embedding", [QUERY, QUERY | {"pos": []}], ':2: "pos" is empty'),
        ("embedding", [QUERY, QUERY | {"query": " "}], ':2: "query" is empty'),
        ("embedding", [QUERY | {"neg": [{"text": "n"}]}], ':1: "neg" must be text'),
        ("embedding", [{"query": "q", "answer": "p", "label": 0}], ":1: .*trained as a match"),
        ("embedding", [SCORED | {"neg_scores": [0]}], ":1: .*1 scores for 2 passages"),
        ("embedding", [SCORED | {"pos_scores": ["nan"]}], ":1: .*finite numbers"),
        (DISTILL, [SCORED, QUERY], ":2: task.distill needs"),
        ("reranker", [QUERY, QUERY | {"neg": ["p"]}], ":2: .*a reranker needs one"),
        ({"type": "reranker", "group_size": 1}, [QUERY], "task.group_size: 1 leaves"),
        ({"type": "reranker", "question": "?" * 2044}, [QUERY], "leave no room"),
        ({"type": "dpo", "pooling": "cls"}, [PAIR], "task.pooling: is for embedding"),
        ({"type": "embedding", "matryoshka": [64]}, [QUERY], "more than the 32 dimensions"),
        ({"type": "embedding", "query_max_length": 4096}, [QUERY], "only 2048 positions"),
    ],
)
def test_a_mistake_is_named_with_its_place(task, rows, message, llama, tmp_path):
    with pytest.raises(InputError, match=message):
        checked(tmp_path, llama, task, rows)


def test_an_encoder_is_refused_what_only_a_language_model_can_do(bert, tmp_path):
    with pytest.raises(InputError, match="is an encoder"):
        checked(tmp_path, bert, "dpo", [PAIR])
    with pytest.raises(InputError, match="is asked no question"):
        checked(tmp_path, bert, {"type": "reranker", "question": "Well?"}, [QUERY])


@pytest.mark.parametrize(
    ("pooling", "extra", "message"),
    [
        ({"pooling_mode": "max"}, [], "pools by max"),
        ({"pooling_mode": "mean", "include_prompt": False}, [], "without the prompt"),
        ({"pooling_mode": "cls"}, [{"type": "x.Dense", "path": "2_Dense"}], "a Dense module"),
    ],
)
def test_a_pooling_that_cannot_be_kept_is_not_replaced_in_silence(
    pooling, extra, message, bert, tmp_path
):
    base = shutil.copytree(bert, tmp_path / "base")
    modules = [{"type": "x.Pooling", "path": "1_Pooling"}, *extra]
    (base / "modules.json").write_text(json.dumps(modules))
    (base / "1_Pooling").mkdir()
    (base / "1_Pooling" / "config.json").write_text(json.dumps(pooling))
    with pytest.raises(InputError, match=message):
        checked(tmp_path, base, "embedding", [QUERY])
    report = checked(tmp_path, base, {"type": "embedding", "pooling": "cls"}, [QUERY])
    assert "by cls pooling" in report.data.notes[0]
