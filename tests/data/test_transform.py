import json
import random
import textwrap

import pytest

from launcher.data import rows, sources
from launcher.errors import InputError
from launcher.evaluation.command import write_rows
from launcher.runs import identity

RAW = [{"de": f"Wort {n}", "en": f"word {n}", "n": n} for n in range(12)]
PAIR = 'return {"prompt": row["de"], "completion": row["en"]}'


@pytest.fixture
def function(bench):
    def write(body, top=""):
        path = bench.folder / "mine.py"
        path.write_text(f"{top}\ndef clean(row):\n{textwrap.indent(body, '    ')}\n")
        return f"{path}:clean"

    return write


def test_rows_are_changed_multiplied_and_dropped_in_both_splits(bench, function):
    clean = function(
        'if row["n"] % 3 == 0:\n    return None\n'
        'return [{"prompt": row[a], "completion": row[b]} for a, b in ("de en".split(), '
        '"en de".split())]'
    )
    by_hand = [
        {"prompt": row[a], "completion": row[b]}
        for row in RAW
        if row["n"] % 3
        for a, b in (("de", "en"), ("en", "de"))
    ]
    data = {"train": bench.file(RAW[:9]), "eval": bench.file(RAW[9:]), "transform": clean}
    assert bench.check(**data) == []
    ours = bench.prepare(**data)
    expected = bench.prepare(bench.file(by_hand[:12]), eval=bench.file(by_hand[12:]))
    assert (ours.folder / "ids.bin").read_bytes() == (expected.folder / "ids.bin").read_bytes()
    summary = bench.summarize(**data)
    assert (summary.examples, summary.eval_examples, summary.dropped_by_transform) == (12, 4, 4)
    assert "4 dropped by data.transform" in summary.counts()

    config, _, pinned = bench.pin(**data)
    write_rows(held_out := bench.folder / "rows", config, pinned, ours.eval.rows["hash"].tolist())
    assert list(map(json.loads, held_out.read_text().splitlines())) == by_hand[12:]


@pytest.mark.parametrize(
    ("name", "content", "body"),
    [
        ("rows.csv", "de;en\nHund;dog\nKatze;cat\n", PAIR),
        (
            "one_column.csv",
            "both\nHund|dog\nKatze|cat\n",
            'return dict(zip(["prompt", "completion"], row["both"].split("|")))',
        ),
        (
            "rows.jsonl",
            '{"said": [{"s": "Hund"}, {"s": "dog"}]}\n{"said": [{"s": "Katze"}, {"s": "cat"}]}\n',
            'return {"prompt": row["said"][0]["s"], "completion": row["said"][1]["s"]}',
        ),
    ],
)
def test_it_gets_rows_of_no_known_shape(bench, function, name, content, body):
    examples = bench.prepare(bench.file(content, name), transform=function(body)).train
    expected = [{"prompt": "Hund", "completion": "dog"}, {"prompt": "Katze", "completion": "cat"}]
    assert (examples.rows["hash"] == bench.prepare(bench.file(expected)).train.rows["hash"]).all()


def test_it_serves_other_tasks(bench, function):
    clean = function('return {"prompt": row["de"], "chosen": row["en"], "rejected": "no"}')
    assert len(bench.prepare(bench.file(RAW), task="dpo", transform=clean).train) == len(RAW)


def test_an_edit_is_another_cache_entry_and_another_run(bench, function):
    file = bench.file(RAW)
    before, _, old = bench.pin(file, transform=function(PAIR))
    before = before.with_plugins(before.plugins)
    after, _, new = bench.pin(file, transform=function(PAIR + "  # edited"))
    assert old.cache != new.cache
    assert identity.changed_settings(before, after) == ["data.transform: its source has changed."]


def test_random_draws_follow_from_the_row(bench, function):
    clean = function(
        'return {"text": f"{random.random()} {numpy.random.rand()}"}', "import numpy, random"
    )

    def contents(raw):
        config, _, pinned = bench.pin(bench.file(raw), transform=clean)
        return list(rows.contents(config, pinned.files[0]))

    state = random.getstate()
    assert contents(RAW) == contents(RAW[::-1])[::-1]
    assert len(set(contents(RAW))) == len(RAW)
    assert random.getstate() == state


@pytest.mark.parametrize(
    ("top", "body", "problem"),
    [
        ("", 'return {"text": row["fr"]}', "mine.py:3: KeyError: 'fr'\n    return {\"text\""),
        ("", 'return row["de"]', "mine.py:2: clean must return a dict, a list of dicts or None, "),
        ("", "return [row, None]", "returned a list that holds NoneType"),
        ("", "yield row", "returned generator"),
        ("", 'return {"text": {1}}', "a row that holds a set"),
        ("", "return {1: 2}", "returned the key 1"),
        ("import uuid", 'return {"text": uuid.uuid4().hex}', "two different results"),
        ("seen = []", 'seen.append(1)\nreturn {"text": str(len(seen))}', "two different results"),
        ("", 'return {"words": row["de"]}', "after data.transform, "),
    ],
)
def test_a_fault_is_said_once_with_the_rows_line(bench, function, top, body, problem):
    with pytest.raises(InputError) as error:
        bench.check(bench.file(RAW, "raw.jsonl"), transform=function(body, top))
    [said] = error.value.problems
    assert "raw.jsonl:1: " in said
    assert problem in said


def test_dropping_every_row_is_refused(bench, function):
    with pytest.raises(InputError, match=r"no row is left.*dropped by data\.transform: 12"):
        bench.prepare(bench.file(RAW), transform=function("return None"))


def test_large_data_has_its_dropped_rows_estimated(bench, function, monkeypatch):
    monkeypatch.setattr(sources, "LARGE", 10)
    summary = bench.summarize(bench.file(RAW), transform=function(f'if row["n"] > 8: {PAIR}'))
    assert (summary.exact, summary.examples, summary.dropped_by_transform) == (False, 3, 9)
