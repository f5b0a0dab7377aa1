"""Each column and turn field is trained, is context, is named as not used, or is refused."""

import csv
import io
import json

import pytest
import yaml

from launcher.config.schema import Config
from launcher.data import rows, sources
from launcher.data.reader import Reader
from launcher.errors import InputError
from tests import tiny

USER, ANSWER = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
WORSE = {"role": "assistant", "content": "B"}
MEMO = "The memo was signed by Ada."
SHAPES = {
    "pair": ("sft", {"prompt": "Q", "completion": "A"}),
    "chat": ("sft", {"messages": [USER, ANSWER]}),
    "text": ("sft", {"text": "T"}),
    "dpo": ("dpo", {"prompt": "Q", "chosen": "A", "rejected": "B"}),
    "whole": ("dpo", {"chosen": [USER, ANSWER], "rejected": [USER, WORSE]}),
    "match": ("embedding", {"question": "Q", "answer": "A"}),
    "triplet": ("reranker", {"query": "Q", "pos": ["A"], "neg": ["B"]}),
}


def located(path, task="sft", **data):
    settings = {"model": {"name": "x"}, "task": {"type": task}, "data": {"train": path, **data}}
    config = Config(output="x", **settings)
    return config, sources.locate(config)


def read(path, task="sft", **data):
    """The last row, and what all rows leave out."""
    config, pinned = located(path, task, **data)
    rows.check_rows(config, pinned)
    reader = Reader(config, pinned.files[0])
    return [reader.parse(r) for r in rows.records(pinned.files[0])][-1], reader.ledger.unused


def refusal(path, task="sft", **data):
    """The one problem, and the settings that it advises."""
    with pytest.raises(InputError) as error:
        read(path, task, **data)
    (problem,) = error.value.problems
    return problem, [yaml.safe_load(line) for line in problem.splitlines() if line[:2] == "  "]


def saved(bench, records, ending):
    if ending == "jsonl":
        return bench.file(records)
    text = io.StringIO()
    writer = csv.DictWriter(text, records[-1])
    writer.writeheader()
    for record in records:
        writer.writerow({k: json.dumps(v) if isinstance(v, list) else v for k, v in record.items()})
    return bench.file(text.getvalue(), "rows.csv")


@pytest.mark.parametrize("ending", ["jsonl", "csv"])
@pytest.mark.parametrize(
    ("shape", "name", "value", "cause"),
    [
        ("pair", "label", False, "speaks against"),
        ("pair", "isCorrect", "No", "speaks against"),
        ("pair", "Feedback", "thumbs_down", "speaks against"),
        ("pair", "is_bad", True, "speaks against"),
        ("pair", "is_safe", False, "speaks against"),
        ("pair", "sample_weight", 0.5, "a weight"),
        ("pair", "Complex_CoT", "Six sevens make 42.", "reasoning"),
        ("pair", "choices", ["red", "green"], "a context"),
        ("chat", "kto_tag", 0, "speaks against"),
        ("chat", "reward", -1.0, "speaks against"),
        ("chat", "loss_mask", [0, 0], "speaks against"),
        ("chat", "images", ["a"], "an image"),
        ("chat", "clip", "clips/a.wav", "a sound"),
        ("chat", "context", MEMO, "a context"),
        ("chat", "documents", [{"title": "Memo", "text": MEMO}], "a context"),
        ("chat", "history", [["q", "a"]], "earlier turns"),
        ("text", "label", 1, "task.type: classification"),
        ("text", "audio", "AAAA", "a sound"),
        ("text", "weight", 0, "a weight"),
        ("dpo", "image_url", "https://example.com/a", "an image"),
        ("dpo", "weight", 2, "a weight"),
        ("dpo", "label", 0, "speaks against"),
        ("dpo", "chosen_reasoning", "It is so.", "reasoning"),
        ("whole", "context", MEMO, "a context"),
        ("match", "relevance", 0, "as a match"),
        ("match", "label", "contradiction", "as a match"),
        ("match", "similarity_score", 0.4, "as a match"),
        ("triplet", "is_relevant", False, "as a match"),
        ("triplet", "labels", [0, 1], "as a match"),
        ("triplet", "weight", 0, "a weight"),
        ("triplet", "query_image", "a.jpg", "an image"),
    ],
)
def test_what_changes_a_row_is_refused_until_ignored(bench, shape, name, value, cause, ending):
    task, row = SHAPES[shape]
    path = saved(bench, [row, *[row | {name: value}] * 30], ending)
    problem, advice = refusal(path, task)
    assert problem.startswith(f'{path}:{2 + (ending == "csv")}: the column "{name}" ')
    assert cause in problem
    assert read(path, task, **advice[-1]) == (read(bench.file([row]), task)[0], {name})


@pytest.mark.parametrize("ending", ["jsonl", "csv"])
@pytest.mark.parametrize(
    ("shape", "extra"),
    [
        *[(shape, {"id": 0, "source": "scan.png", "category": "no"}) for shape in SHAPES],
        *[(shape, {"label": None, "images": [], "weight": 1, "passage": " "}) for shape in SHAPES],
        ("pair", {"label": True, "rating": 4, "has_image": False, "docker_image": "python:3"}),
        ("pair", {"reasoning": "off", "document": "memo-7", "judge_reasoning": "It is right."}),
        ("pair", {"chosen": "No", "rejected": "1"}),
        ("text", {"score": -3, "meta": {"bytes": 12}, "part_of_speech": "noun"}),
        ("dpo", {"score_chosen": 8, "score_rejected": 0, "rationale": "The first is kinder."}),
        ("whole", {"prompt": "Q", "messages": [USER, ANSWER], "chosen-rating": 0}),
        ("match", {"label": 1, "votes": 12, "title": "A title"}),
        ("triplet", {"scores": [0.9, 0.0], "pos_scores": [2], "type": "normal"}),
    ],
)
def test_metadata_is_named_and_changes_nothing(bench, shape, extra, ending):
    task, row = SHAPES[shape]
    got, unused = read(saved(bench, [row | extra], ending), task)
    assert unused == set(extra)
    assert "pos_scores" in extra or got == read(bench.file([row]), task)[0]


@pytest.mark.parametrize(
    ("shape", "extra", "expected"),
    [
        ("pair", {"Passage": MEMO}, {"input": MEMO}),
        ("pair", {"contexts": ["One.", "Two."]}, {"input": "One.\n\nTwo."}),
        ("chat", {"thinking": MEMO}, {"reasoning_content": MEMO}),
        ("chat", {"system message": MEMO}, {"role": "system", "content": MEMO}),
        ("text", {"label": "spam"}, {"role": "assistant", "content": "spam"}),
        ("dpo", {"article": MEMO}, {"input": MEMO}),
    ],
)
def test_the_advice_to_use_a_column_works(bench, shape, extra, expected):
    task, row = SHAPES[shape]
    path = bench.file([row | extra])
    got, unused = read(path, task, **refusal(path, task)[1][0])
    assert any(turn | expected == turn for turn in getattr(got, "rejected", got).messages)
    assert not unused


def test_a_context_beside_a_short_answer_can_be_the_passage(bench):
    path = bench.file([{"question": "Q", "context": MEMO, "answer": "Ada"}])
    row, unused = read(path, "embedding", **refusal(path, "embedding")[1][0])
    assert ([passage.text for passage in row.positives], unused) == ([MEMO], {"answer"})


@pytest.mark.parametrize(
    ("task", "row"),
    [
        ("sft", {"question": "Q", "context": MEMO, "answer": "A"}),
        ("sft", {"prompt": "Q", "input": MEMO, "completion": [ANSWER]}),
        ("dpo", {"prompt": "Q", "context": MEMO, "chosen": [ANSWER], "rejected": [WORSE]}),
    ],
)
def test_a_context_joins_any_prompt(bench, task, row):
    got, unused = read(bench.file([row]), task)
    assert (getattr(got, "rejected", got).messages[0], unused) == (USER | {"input": MEMO}, set())


def test_a_context_is_not_repeated_or_used_against_the_users_will(bench):
    row, unused = read(bench.file([{"prompt": f"{MEMO} Who?", "context": MEMO, "response": "A"}]))
    assert ("input" in row.messages[0], unused) == (False, {"context"})
    path = bench.file([{"question": "Q", "context": MEMO, "answer": "A"}])
    assert read(path, ignore_columns=["Context"])[0].messages == [USER, ANSWER]
    assert 'Did you mean "context"' in bench.check(path, ignore_columns=["contxt"])[0]


@pytest.mark.parametrize(
    "flag",
    [
        {"weight": 0},
        {"weight": "0.0"},
        {"loss": False},
        {"train": "FALSE"},
        {"Training": "no"},
        {"step_loss_mask": 0},
        {"masked": True},
        {"weight": 1, "loss": False},
    ],
)
def test_a_turn_that_is_marked_off_is_only_context(bench, flag):
    path = bench.file([{"messages": [USER, WORSE | flag, USER, ANSWER | {"loss": "True"}]}])
    assert read(path)[0].trained == [3]
    assert read(path, ignore_columns=list(flag))[0].trained == [1, 3]


def test_ignoring_a_rows_weight_keeps_those_of_its_turns(bench):
    path = bench.file([{"messages": [USER, WORSE | {"weight": 0}, USER, ANSWER], "weight": 2}])
    assert read(path, **refusal(path)[1][0])[0].trained == [3]


@pytest.mark.parametrize("task", ["sft", "dpo"])
@pytest.mark.parametrize(
    "field",
    [
        {"images": ["a.png"]},
        {"thought": "Let me see."},
        {"label": False},
        {"no_loss": True},
        {"train_detail": [{"begin_offset": 0, "end_offset": 1, "train": False}]},
        {"tool_call": {"name": "f"}},
        {"content": [{"type": "text", "text": "A", "train": False}]},
    ],
)
def test_a_field_that_changes_a_turn_is_refused_until_ignored(bench, task, field):
    turns = [USER, ANSWER | field]
    path = bench.file([{"messages": turns, "rejected_response": "B"}])
    problem, (advice,) = refusal(path, task)
    assert f"{path}:1: turn 2: its " in problem
    row, unused = read(path, task, **advice)
    assert getattr(row, "chosen", row).messages == [USER, ANSWER]
    assert set(advice["ignore_columns"]) <= unused


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"messages": [USER, ANSWER], "rejected_response": "B"}, {}),
        ({"messages": [USER, ANSWER], "rejected_response": "B"}, {"chosen": "messages"}),
        ({"messages": [USER, ANSWER], "rejected_messages": [USER, WORSE]}, {}),
        ({"query": "Q", "response": "A", "rejected_response": "B"}, {}),
        ({"messages": [USER, ANSWER], "chosen": "A", "rejected": "B"}, {}),
    ],
)
def test_a_conversation_may_end_in_the_chosen_answer(bench, row, columns):
    (chosen, rejected), unused = read(bench.file([row]), "dpo", columns=columns)
    assert (chosen.messages, rejected.messages) == ([USER, ANSWER], [USER, WORSE])
    assert (chosen.trained, rejected.trained, unused) == ([1], [1], set())


@pytest.mark.parametrize("shape", ["pair", "chat", "dpo", "whole"])
@pytest.mark.parametrize("spell", [dict, json.dumps])
def test_a_row_keeps_its_template_options(bench, shape, spell):
    (task, row), options = SHAPES[shape], {"enable_thinking": True}
    got, unused = read(bench.file([row | {"chat_template_kwargs": spell(options)}]), task)
    assert (getattr(got, "rejected", got).options, unused) == (options, set())


def test_the_plan_names_all_that_is_not_used_wherever_it_first_occurs(bench):
    late = {"messages": [USER | {"time": 3}, ANSWER], "label": False, "origin": "x"}
    path = bench.file([*tiny.rows(3000), late])
    summary = bench.summarize(path, ignore_columns=["label"])
    assert summary.public()["unused_columns"] == ["label", "messages.time", "origin"]
    assert '"label", "messages.time", "origin"' in "".join(summary.notes)


def test_a_verdict_beyond_the_sample_is_refused_when_the_data_is_prepared(bench, monkeypatch):
    monkeypatch.setattr(sources, "LARGE", 1000)
    monkeypatch.setattr(rows, "_CHECKED", 1000)
    path = bench.file([*tiny.rows(100), SHAPES["pair"][1] | {"label": False}])
    assert bench.check(path) == []
    with pytest.raises(InputError, match=':101: the column "label"'):
        bench.prepare(path)


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ("chat", 6893714494413663895),
        ("dpo", 17191653631810523497),
        ("triplet", 10594553454706776146),
    ],
)
def test_the_hashes_that_series_have_stored_stay_the_same(bench, shape, expected):
    task, row = SHAPES[shape]
    config, pinned = located(bench.file([row | {"id": 1}]), task)
    assert list(rows.contents(config, pinned.files[0])) == [expected]


def test_options_in_columns_of_their_own_are_refused_unless_the_prompt_has_them(bench):
    row = {"question": "Which is red?", "A": "A lime", "B": "A rose", "answer": "B"}
    problem, advice = refusal(bench.file([row]))
    assert "the columns A, B hold the question's options" in problem
    assert read(bench.file([row]), **advice[-1])[1] == {"A", "B"}
    assert read(bench.file([row | {"question": "A lime or A rose?"}]))[1] == {"A", "B"}


@pytest.mark.parametrize(("last", "advised"), [("answers", "answers"), ("spans", "NAME")])
def test_advice_takes_no_title_for_the_answer(bench, last, advised):
    row = {"id": 1, "title": "T", "context": MEMO, "question": "Q", last: "A"}
    assert refusal(bench.file([row]))[1] == [
        {"columns": {"prompt": "question", "completion": advised}}
    ]


def test_a_system_column_fills_an_empty_system_turn(bench):
    row = {"system": "Be brief.", "messages": [{"role": "system", "content": ""}, USER, ANSWER]}
    assert read(bench.file([row]))[0].texts == ["Be brief.", "Q", "A"]
