import csv
import io
import json
import subprocess
import sys

import pytest
import yaml

from launcher.data import cells, preferences, rows, shapes, sources
from launcher.errors import InputError
from tests import tiny

USER, ANSWER = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
PARTS = [{"type": "text", "text": "A"}, {"type": "text", "text": "B"}]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": [USER, ANSWER], "prompt": "unused"}, ["Q", "A"]),
        ({"messages": [USER, {"Role": "Assistant", "content": PARTS}]}, ["Q", "AB"]),
        (
            {
                "system": "S",
                "conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}],
            },
            ["S", "Q", "A"],
        ),
        ({"instruction": "Q", "input": "", "output": "A", "text": "unused"}, ["Q", "A"]),
        ({"instruction": "Q", "output": "A", "history": [["q", "a"]]}, ["q", "a", "Q", "A"]),
        ({"prompt": [USER], "completion": [ANSWER]}, ["Q", "A"]),
        ({"question": "Q", "answer": 42, "response": " ", "output": 42}, ["Q", "42"]),
        ({"messages": None, "prompt": "Q", "completion": "A"}, ["Q", "A"]),
        ({"prompt": None, "completion": None, "text": "T"}, "T"),
        ({"text": "T", "id": None}, "T"),
    ],
)
def test_usual_shapes_need_no_configuration(bench, row, expected):
    assert bench.rows(bench.file([row])) == [expected]


def test_named_columns_win_over_usual_ones(bench):
    path = bench.file([{"question": "Q", "answer": "short", "Worked": "long", "body": "T"}])
    assert bench.rows(path, columns={"completion": "worked"}) == [["Q", "long"]]
    assert bench.rows(path, columns={"text": "body"}) == ["T"]
    assert bench.rows({"path": path, "columns": {}}, columns={"text": "body"}) == [["Q", "short"]]
    with pytest.raises(InputError, match=r'no row has a column "wroked"\. Did you mean "Worked"'):
        bench.check(path, columns={"completion": "wroked"})


@pytest.mark.parametrize(
    ("row", "advised"),
    [
        ({"instruction": "I", "question": "Q", "answer": "A"}, ["I", "A"]),
        ({"question": "Q", "answer": "A", "Response": "R"}, ["Q", "A"]),
        ({"text": "Q", "response": "A"}, ["Q", "A"]),
        ({"prompt": "Q", "text": "A"}, ["Q", "A"]),
    ],
)
def test_rival_columns_are_refused_with_a_line_that_settles_it(bench, row, advised):
    path = bench.file([*tiny.rows(1), row, row])
    with pytest.raises(InputError, match=r":2: the column .* would be left out") as error:
        bench.check(path)
    (problem,) = error.value.problems
    setting = yaml.safe_load(problem.splitlines()[1])
    assert bench.rows(bench.file([row]), **setting) == [advised]
    assert len(bench.check(bench.file([row]), **setting)) == ("Response" in row)


def test_a_preference_with_two_prompts_is_refused():
    row = {"instruction": "I", "question": "Q", "chosen": "A", "rejected": "B"}
    with pytest.raises(cells.BadRow, match="prompt: instruction, input: question"):
        preferences.parse(row, {})
    chosen = preferences.parse(row, {"prompt": "instruction", "input": "question"}).chosen
    assert chosen.messages[0] == {"role": "user", "content": "I", "input": "Q"}


def test_a_known_column_that_is_left_out_is_pointed_out_once(bench):
    chat = {"messages": [USER, ANSWER]}
    (warning,) = bench.check(bench.file([chat, *[chat | {"response": "R"}] * 2]))
    assert '"response" is not used' in warning
    pair = {"instruction": "Q", "output": "A"}
    assert '"text" is not used' in bench.check(bench.file([pair | {"text": "T"}]))[0]
    assert bench.check(bench.file([pair | {"text": "### Q ### A"}])) == []


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_turns_in_a_cell_are_turns(bench, spell):
    literal = spell([{"role": "admin", "content": "x"}]), spell([USER, ANSWER])
    cells = [
        ("prompt", "completion"),
        (spell([USER]), spell([ANSWER])),
        (spell([USER]), "A"),
        ("Q", spell([ANSWER])),
        (spell(USER), spell(ANSWER)),
        literal,
    ]
    text = io.StringIO()
    csv.writer(text).writerows(cells)
    assert bench.rows(bench.file(text.getvalue(), "a.csv")) == [["Q", "A"]] * 4 + [list(literal)]


def call(**function):
    return {"role": "assistant", "tool_calls": [{"function": function}]}


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ({"name": "f", "args": {"x": 1}, "id": "1", "type": "tool_call"}, {"x": 1}),
        ({"name": "f", "input": {"x": 1}, "id": "1", "type": "tool_use"}, {"x": 1}),
        ({"function": {"name": "f"}, "Arguments": '{"x": 1}'}, {"x": 1}),
        ({"function": {"name": "f"}, "id": "1", "index": 0}, {}),
    ],
)
def test_a_call_keeps_its_arguments_under_any_usual_key(written, arguments):
    row = shapes.parse({"messages": [USER, {"role": "assistant", "tool_calls": [written]}]}, {})
    assert row.messages[1]["tool_calls"][0]["function"] == {"name": "f", "arguments": arguments}


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"ask": "Q", "reply": "A"}, "columns: {prompt: ask, completion: reply}"),
        ({"prompt": "Q"}, "the row has no completion"),
        ({"prompt": "Q", "completion": None}, '"completion" must be text, but is null'),
        ({"prompt": "Q", "completion": None, "text": "T"}, '"completion" must be text'),
        ({"prompt": "Q", "completion": ["A"]}, '"completion" must be text, but is a list'),
        ({"messages": []}, '"messages" is empty'),
        ({"messages": "hello"}, '"messages" must be a list'),
        ({"messages": [USER]}, "has no assistant turn"),
        ({"messages": [USER, {"role": "asistant", "content": "A"}]}, 'Did you mean "assistant"?'),
        ({"messages": [USER, {"role": "assistant", "text": "A"}]}, 'turn 2: it has no "content"'),
        ({"messages": [{"content": "Q"}, ANSWER]}, 'turn 1: it has no "role"'),
        ({"messages": [USER, ANSWER | {"weight": 0.5}]}, '"weight" must be 0 or 1'),
        ({"messages": [USER | {"content": [{"type": "image"}]}, ANSWER]}, 'of type "image"'),
        ({"messages": [USER, call(name="f", arguments="{x")]}, "is not valid JSON"),
        ({"messages": [USER, call(arguments="{}")]}, 'the tool call has no "name"'),
        ({"messages": [USER, call(name="f", params={"x": 1})]}, '"params" but no "arguments"'),
        ({"prompt": f"[{USER} {USER}]", "completion": "A"}, '"prompt" must be a list, but is not'),
        ({"messages": [USER, ANSWER], "tools": 3}, '"tools" must be a list'),
    ],
)
def test_a_bad_row_is_named_with_its_line_and_cause(bench, row, expected):
    path = bench.file([*tiny.rows(2), row])
    with pytest.raises(InputError) as error:
        bench.check(path)
    (problem,) = error.value.problems
    assert problem.startswith(f"{path}:3: ")
    assert expected in problem


def test_many_problems_come_at_once_but_not_without_end(bench):
    with pytest.raises(InputError) as error:
        bench.check(bench.file([{"ask": "Q", "reply": "A"}] * 50 + [{"messages": []}] * 50))
    assert len(error.value.problems) == rows.MAX_PROBLEMS + 1
    assert sum("columns:" in problem for problem in error.value.problems) == 1


def test_overlap_is_counted_whatever_the_shape(bench):
    train = tiny.rows(5)
    same = [{"question": row["prompt"], "answer": row["completion"]} for row in train[:2]]
    held_out = bench.file(tiny.rows(1, seed=1) + same)
    assert bench.summarize(bench.file(train), eval=held_out).also_held_out == 2
    assert bench.summarize(bench.file(train[2:]), eval=held_out).warnings == []


def test_an_empty_prompt_is_pointed_out(bench):
    path = bench.file([*tiny.rows(2), {"prompt": " ", "completion": "A"}])
    assert f"1, the first at {path}:3" in bench.check(path)[0]


def test_large_data_is_sampled_by_the_check_and_read_whole_by_prepare(bench, monkeypatch):
    monkeypatch.setattr(sources, "LARGE", 1000)
    monkeypatch.setattr(rows, "_CHECKED", 1000)
    path = bench.file([*tiny.rows(100), {"messages": []}])
    assert bench.check(path) == []
    with pytest.raises(InputError, match=":101: "):
        bench.prepare(path)
    assert not [path for path in (bench.folder / "cache").iterdir() if path.is_dir()]


def test_rows_are_checked_without_the_slow_imports(bench):
    script = """
import sys
from launcher.config.schema import Config
from launcher.data import prepare, rows, sources
config = Config(output="x", model={"name": "x"}, data={"train": sys.argv[1:]})
rows.check_rows(config, sources.locate(config))
print(*{"torch", "transformers", "datasets", "pyarrow"} & set(sys.modules), end="")
"""
    files = [bench.file(tiny.rows(2)), bench.file("text\nT\n", "a.csv")]
    assert subprocess.check_output([sys.executable, "-c", script, *files], timeout=60) == b""
