import csv
import gzip
import io
import json
import math
import pickle
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from launcher.data import formats
from launcher.errors import InputError

PAIRS = [["Bond's number?", "007"], ["a, b; c\td", "NA"], ['Say "é"\nnow', "null"], ["π", "1.50"]]
ROWS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
ARRAY = json.dumps(ROWS, indent=2)
GOOD = '{"prompt": "a", "completion": "b"}'


def table(separator=",", header=("prompt", "completion"), extra=()):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator="\n")
    writer.writerows([*row, *extra] for row in [header, *PAIRS])
    return text.getvalue()


def windows(text):
    return "\ufeff" + text.replace("\n", "\r\n")


SAVED = {
    "clean.jsonl": LINES,
    "windows.jsonl": windows(LINES),
    "blank lines.jsonl": "\n" + LINES.replace("}\n", "} \n \n").rstrip(),
    "joined.jsonl": "".join("\ufeff" + line for line in LINES.splitlines(keepends=True)),
    "CASE.JSONL": LINES.replace('"prompt"', '"Prompt"').replace('"completion"', '"COMPLETION "'),
    "array.jsonl": ARRAY,
    "indented.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "lines.json": LINES,
    "wrapped.json": json.dumps({"data": ROWS}),
    "wrapped and indented.json": windows("\n" + json.dumps({"rows": ROWS}, indent=2) + "\n"),
    "examples first.jsonl": "\n".join(json.dumps({"shots": ROWS[:1]} | row) for row in ROWS),
    "one line.json": json.dumps(ROWS),
    "windows.json": windows("\n" + ARRAY + "\n\n"),
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
    "packed.json.gz": gzip.compress(windows(ARRAY).encode()),
    "clean.csv": table(),
    "windows.csv": windows(table()),
    "mac.csv": table().replace("\n", "\r"),
    "semicolons.csv": table(";"),
    "pipes.csv": table("|"),
    "tabs.csv": table("\t"),
    "tabs.tsv": table("\t"),
    "excel hint.csv": "sep=;\n" + table(";"),
    "title.csv": "Support questions, March;\n;\n" + table(";", (" Prompt", "COMPLETION")) + ";\n\n",
    "known title.csv": "Conversations,\n" + table(header=("question", "answer")),
    "bare title.csv": "Messages\n\n" + table(";"),
    "dated title.tsv": "Text\tMarch\n" + table("\t"),
    "empty columns.csv": table(extra=("", "")),
    "repeated header.csv": table().replace("π", "prompt,completion\nπ"),
    "packed.csv.gz": gzip.compress(table().encode()),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(bench, name):
    assert bench.rows(bench.file(SAVED[name], name)) == PAIRS


@pytest.mark.parametrize("before", [0, 2000])
@pytest.mark.parametrize(
    "pairs",
    [
        [['"Hello" in French?', "Bonjour"], ['"Yes"', '""']],
        [["a", '"To be'], ["b", "c"]],
        [["a", '"To be'], ["b", 'a 5" nail'], ["c", '12"']],
    ],
)
def test_quotes_in_a_plain_tsv_are_text(bench, pairs, before):
    pairs = [["q", "a"]] * before + pairs
    text = "\n".join(map("\t".join, [["prompt", "completion"], *pairs]))
    assert bench.rows(bench.file(text, "plain.tsv")) == pairs


def test_a_long_quoted_tsv_is_not_taken_for_a_plain_one(bench):
    pairs = [['Say "a"', "a"]] * 1000 + [["Two", "lines\nhere"], ["Code", "if a:\n\tb"]]
    text = io.StringIO()
    csv.writer(text, delimiter="\t").writerows([["prompt", "completion"], *pairs])
    assert bench.rows(bench.file(text.getvalue(), "quoted.tsv")) == pairs


def test_one_column_is_told_from_a_title(bench):
    cells = ["Hello, world", "a; b | c", "Read, text, now", '"Hi", she said']
    assert bench.rows(bench.file("\n".join(["text", *cells]), "one.tsv")) == cells
    assert bench.rows(bench.file("Messages,\nid,text\n1,T\n", "titled.csv")) == ["T"]


BROKEN = {
    "syntax.jsonl": (f'{GOOD}\n\n{{"prompt": }}\n', ":3: not valid JSON"),
    "half a line.jsonl": (f"{GOOD}\n{GOOD[:14]}", ":2: not valid JSON"),
    "list.jsonl": (f"{GOOD}\n[1]\n", ":2: a row must be an object"),
    "deep.jsonl": (GOOD + "\n" + "[" * 100_000, ":2: the JSON is nested too deeply"),
    "latin.jsonl": (f"{GOOD}\n".encode() + b'{"text": "caf\xe9"}', ": is not UTF-8 text"),
    "latin.json.gz": (gzip.compress(b'[{"text": "caf\xe9"}]'), ": is not UTF-8 text"),
    "surrogate.jsonl": ('{"text": "\\ud83d"}', ':1: "text" holds half of a character'),
    "empty.jsonl": ("\n", ": has no rows"),
    "syntax.json": (f'[\n{GOOD},\n{{\n"prompt": oops}}]', ":4: not valid JSON"),
    "comma.json": (f"[\n{GOOD}\n{GOOD}]", ":3: not valid JSON: a comma is missing"),
    "cut.json": (f"[\n{GOOD},\n{GOOD}", ":3: the file ends before"),
    "late.json": ("[" + f"{GOOD},\n" * 9000 + '{"prompt": "a"}]', ":9001: the row has no compl"),
    "cells.csv": ('prompt,completion\n"a\nb",c\nd,e,f\n', ":4: the header has 2 cells"),
    "few cells.csv": ("prompt,completion\nd\n", ":2: the header has 2 cells"),
    "quote.csv": ('prompt,completion\na,b\n"c,d\ne,f\n', ":3: a quoted cell does not end"),
    "twice.csv": ("prompt,completion,Prompt\na,b,c\n", ':1: two columns are named "prompt"'),
    "utf16.csv": ("prompt,completion\na,b\n".encode("utf-16"), ": is not UTF-8 text"),
    "unmarked.csv": ("prompt,completion\na,b\n".encode("utf-16-le"), ": is not UTF-8 text"),
    "unmarked.jsonl.gz": (gzip.compress(GOOD.encode("utf-16-be")), ": is not UTF-8 text"),
    "wrapped.json": (f'{{"data": [\n{GOOD},\n{{"prompt": "a"}}]}}', ":3: the row has no compl"),
    "wrapped names.json": ('{"data": [{"q": "a", "r": "b"}]}', "{prompt: q, completion: r}"),
    "splits.json": (json.dumps({"train": ROWS, "test": ROWS}), 'seem to be inside "train"'),
    "turns.jsonl": ('{"chat": [{"from": "gpt", "value": "a"}]}', "columns: {messages: chat}"),
    "empty.arrow": ("", ": is not a whole arrow file"),
    "joined.tsv": ('prompt\tcompletion\na\t"To be\nb\tc\nd\t12"\n', ":2: a quote opens here and"),
    "joined column.tsv": (
        'text\na\n"To be\nb\n12"\n',
        ":3: a quote opens here and closes on line 5",
    ),
    "names.tsv": ("sentence\nHello, world\n", "columns: {text: sentence}"),
    "names.csv": ("Title\nask;reply\na, b, c;d\n", "columns: {prompt: ask, completion: reply}"),
    "value.csv": ("ask,kind\nWhy?,text\nHow?,code\n", 'the columns "ask", "kind" are of no'),
    "fenced.json": (f"```json\n{ARRAY}\n```", ":1: not valid JSON: the file starts with '```json'"),
    "cut.jsonl.gz": (gzip.compress(LINES.encode())[:-20], ": cannot be read"),
    "plain.jsonl.gz": (LINES, ": cannot be read"),
    "fake.parquet": (LINES, ": is not a whole parquet file"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_refused_with_its_line(bench, name):
    content, expected = BROKEN[name]
    with pytest.raises(InputError) as error:
        bench.check(bench.file(content, name))
    assert name in str(error.value)
    assert expected in str(error.value)


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [
        ("a.jsonl.gz", f'{GOOD}\n{{"text": "', "x"),
        ("a.json.gz", f'[{GOOD},\n{{"text": "', "x"),
        ("a.csv.gz", 'text\n"', "x" * 99 + "\n"),
    ],
    ids=["lines", "array", "table"],
)
def test_an_endless_row_is_refused_without_being_read(bench, name, start, filler):
    packed = gzip.compress((start + filler * (3 * formats.MAX_ROW // len(filler))).encode(), 1)
    # Reading on would come to the damaged end, and report that.
    with pytest.raises(InputError, match=":2: the row is larger than the limit of 4 MiB"):
        bench.check(bench.file(packed[:-20], name))


@settings(
    max_examples=25,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    st.lists(st.dictionaries(st.text(), st.text() | st.booleans() | st.integers()), max_size=4),
    st.integers(-150, 0),
    st.sampled_from([None, 1]),
)
def test_an_array_reads_the_same_wherever_a_chunk_ends(tmp_path, rows, shift, indent):
    rows = [{"text": "x" * (2**16 + shift)}, *rows]
    path = tmp_path / "rows.json"
    path.write_text(json.dumps(rows, indent=indent))
    assert [record.value for record in formats.read(path, bool)] == rows


def test_a_wrapped_array_may_be_larger_than_a_row(bench):
    rows = [{"text": "x" * 2**20}] * 5
    assert len(bench.rows(bench.file(json.dumps({"data": rows}), "a.json"))) == 5
    with pytest.raises(InputError, match='only "}" may follow'):
        bench.check(bench.file(json.dumps({"train": rows, "test": rows[:1]}), "a.json"))


@pytest.mark.parametrize("number", ["1.10", "1e3", "-0.50", "1E+400", "0.1", "12345678901234567.8"])
def test_a_number_is_trained_as_it_was_written(bench, number):
    line = f'{{"prompt": "Q", "completion": {number}}}'
    (record,) = formats.read(Path(bench.file(line)), bool)
    assert bench.rows(bench.file(line)) == [["Q", number]]
    # Workers get their records as pickles, and a partition writes them out again.
    assert formats.dumps(pickle.loads(pickle.dumps(record)).value) == line


def test_an_argument_stays_a_number(bench):
    ours = bench.prepare(bench.file(json.dumps(calling(x=1.5)).replace("1.5", "1.50"))).train
    reference = bench.prepare(bench.file([calling(x=1.5)])).train
    assert [list(ids) for ids, _ in ours] == [list(ids) for ids, _ in reference]


@pytest.mark.parametrize("name", ["rows.parquet", "feather.arrow"])
def test_only_the_used_columns_of_a_typed_table_can_be_at_fault(bench, name):
    import pyarrow.feather
    import pyarrow.parquet

    def saved(**columns):
        write = pyarrow.feather.write_feather if "feather" in name else pyarrow.parquet.write_table
        write(pyarrow.table({"prompt": ["Q"], "completion": ["A"]} | columns), bench.folder / name)
        return str(bench.folder / name)

    late, large = pyarrow.array([2**30], pyarrow.date32()), ["x" * (formats.MAX_ROW + 1)]
    nested = pyarrow.StructArray.from_arrays([late], ["day"])
    unused = {"blob": [bytes(5 * 2**20)], "html": large, "day": late, "meta": nested}
    assert bench.rows(saved(**unused, input=[math.nan])) == [["Q", "A"]]
    assert bench.rows(saved(completion=pyarrow.array([0.1], "float32"))) == [["Q", "0.1"]]
    for column, cause in [(large, "larger than"), (late, "out of range"), ([math.nan], "is null")]:
        with pytest.raises(InputError, match=f":1: .*{cause}"):
            bench.check(saved(completion=column))


def calling(**arguments):
    call = {"function": {"name": "f", "arguments": arguments}}
    turns = [{"role": "user", "content": "Go"}, {"role": "assistant", "tool_calls": [call]}]
    return {"messages": turns}


@pytest.mark.parametrize("how", ["parquet", "saved", "saved as json"])
def test_no_null_from_a_schema_enters_a_tool_call(bench, how):
    import datasets
    import pyarrow.parquet

    rows = [calling(city="Oslo"), calling(days=2)]
    path = bench.folder / "rows.parquet"
    if how == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    else:
        path = bench.folder / "saved"
        features = datasets.Features(messages=datasets.List(datasets.Json()))
        train = datasets.Dataset.from_list(rows, features if "json" in how else None)
        datasets.DatasetDict(train=train, test=train.select([0])).save_to_disk(path)
    ours, reference = bench.prepare(str(path)).train, bench.prepare(bench.file(rows)).train
    assert [list(ids) for ids, _ in ours] == [list(ids) for ids, _ in reference]
