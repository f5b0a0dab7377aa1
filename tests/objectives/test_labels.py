"""Which labels a classifier gets from its rows, however they were saved."""

import pytest

from launcher.artifacts import hub
from launcher.config.schema import Config
from launcher.data import rows, sources
from launcher.data.labels import LabelTargets
from launcher.errors import InputError
from tests import tiny
from tests.training import runs


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.encoder(tmp_path_factory.mktemp("bert"))


def head_of(base, train, held_out=None, **task):
    data = {"train": str(train), "eval": held_out and str(held_out)}
    task = {"type": "classification", **task}
    config = Config(output=train.parent / "run", model={"name": str(base)}, data=data, task=task)
    rows.check_rows(config, located := sources.locate(config))
    head = config.task.head(config, hub.pin(str(base)), located, None)
    targets = LabelTargets(head)
    found = [targets.of(row.label) for row, _ in rows.good(config, located.files[0])]
    return head.problem, head.labels, found


def written(path, labels):
    return tiny.write_jsonl(path, [{"text": f"t{n}", "label": one} for n, one in enumerate(labels)])


@pytest.mark.parametrize(
    ("labels", "task", "problem", "names", "targets"),
    [
        (["spam", "Ham", " ham"], {}, "single_label", ["Ham", "spam"], [[1], [0], [0]]),
        (["e\u0301", "\xe9", "a"], {}, "single_label", ["a", "e\u0301"], [[1], [1], [0]]),
        ([10, "2", 2.0], {}, "single_label", ["2", "10"], [[1], [0], [0]]),
        ([True, "FALSE", "true"], {}, "single_label", ["FALSE", "true"], [[1], [0], [1]]),
        ([1, "no"], {"labels": ["no", "yes"]}, "single_label", ["no", "yes"], [[1], [0]]),
        ([["b", "a"], [], "b"], {}, "multi_label", ["a", "b"], [[0, 1], [], [1]]),
        ([[0, 1, 1], [1.0, 0, 0]], {}, "multi_label", ["0", "1", "2"], [[1, 2], [0]]),
        ([[0, 1], [1]], {}, "multi_label", ["0", "1"], [[0, 1], [1]]),
        ([1, 0.25], {}, "regression", ["value"], [[1], [0.25]]),
        ([1, 5], {"problem": "regression"}, "regression", ["value"], [[1], [5]]),
    ],
)
def test_the_column_tells_the_problem(labels, task, problem, names, targets, base, tmp_path):
    found = head_of(base, written(tmp_path / "t.jsonl", labels), **task)
    assert found == (problem, names, targets)


def test_a_spreadsheet_gives_what_json_gives(base, tmp_path):
    (table := tmp_path / "t.csv").write_bytes(b"\xef\xbb\xbfText;Label\r\nt0;0,5\r\n\r\nt1;2\r\n")
    assert head_of(base, table) == head_of(base, written(tmp_path / "t.jsonl", [0.5, 2]))


@pytest.mark.parametrize(
    ("labels", "held_out", "task", "said"),
    [
        (
            ["good", "bad"],
            ["bad", "god"],
            {},
            'e.jsonl:2: the label "god" is in no training row. Did',
        ),
        (
            ["a", "c"],
            ["a"],
            {"labels": ["a", "b"]},
            't.jsonl:2: the label "c" is not in task.labels',
        ),
        (["a", "A"], ["a"], {}, 'its only labels are "A"'),
        (["a", None, "b"], ["a"], {}, 't.jsonl:2: "label" is null'),
        (["a", " ", "b"], ["a"], {}, 't.jsonl:2: "label" is empty'),
        ([0.5, 1], ["high"], {}, 'e.jsonl:1: the label "high" is no number'),
        ([0.5, 1, "n/a"], [1], {}, 't.jsonl:3: the label "n/a" is no number'),
        (["a", "b"], ["a"], {"class_weights": {"c": 2}}, 'there is no label "c"'),
    ],
)
def test_a_wrong_label_is_named(labels, held_out, task, said, base, tmp_path):
    files = written(tmp_path / "t.jsonl", labels), written(tmp_path / "e.jsonl", held_out)
    with pytest.raises(InputError) as error:
        head_of(base, *files, **task)
    assert said in error.value.problems[0]


def test_a_label_that_only_held_out_rows_have_is_a_warning(base, tmp_path):
    records = [{"text": f"t{n}", "label": label} for n, label in enumerate("abc")]
    task = {"type": "classification", "labels": [*"abc"]}
    run = runs.new_run(tmp_path, base, records[:2], records, task=task)
    [said] = run.config().task.warnings(run.config(), run.plan())
    assert f'"c" (at {tmp_path}/eval.jsonl:3) is in no row that is trained on' in said
