"""The `partition` command."""

import json
from collections import Counter

import pytest
import yaml

from launcher import manifest
from launcher.cli.app import main
from tests import tiny

ROWS = [
    {"instruction": f"Frage {n}?", "context": "", "response": "Jå.", "category": "abcdefgh"[n % 8]}
    for n in range(240)
]


@pytest.fixture
def partition(tmp_path, capsys):
    outputs = (tmp_path / f"clients-{number}" for number in range(99))

    def run(*options, data=None, output=None, code=0):
        data = data or tiny.write_jsonl(tmp_path / "all.jsonl", ROWS)
        output = output or next(outputs)
        with pytest.raises(SystemExit) as end:
            main(["partition", str(data), str(output), *options])
        said = capsys.readouterr()
        assert end.value.code == code, said
        run.said = said.out + said.err
        return {path.stem: json.loads(path.read_bytes()) for path in sorted(output.glob("*.json"))}

    return run


def test_an_empty_folder_behind_a_link_is_filled(partition, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    (tmp_path / "link").symlink_to(scratch)
    assert len(partition("--clients=2", output=tmp_path / "link")) == 3
    assert (tmp_path / "link").is_symlink()
    assert manifest.holds(scratch, manifest.read(scratch))


def kinds(files):
    return [Counter(r["category"] for r in rows) for name, rows in files.items() if "local" in name]


@pytest.mark.parametrize("by", ["even", "shards", "dirichlet"])
def test_every_row_goes_unchanged_to_one_place_as_the_seed_says(partition, by):
    options = ("--clients=6", f"--by={by}", "--test-size=0.1", "--json")
    files = partition(*options)
    table = {line["file"]: line for line in json.loads(partition.said)["files"]}
    assert files == partition(*options) != partition(*options, "--seed=1")
    pooled = files.pop("global_training")
    assert list(files) == ["global_test", *(f"local_training_{number}" for number in range(6))]
    assert sorted((row for rows in files.values() for row in rows), key=ROWS.index) == ROWS
    assert pooled == [row for row in ROWS if row not in files["global_test"]]
    assert len(pooled) == 216
    for name, rows in files.items():
        line = table[f"{name}.json"]
        assert (line["rows"], line["categories"]) == (
            len(rows),
            Counter(r["category"] for r in rows),
        )


def test_each_method_has_its_skew(partition):
    assert {own.total() for own in kinds(partition("--clients=7"))} == {34, 35}
    assert all(len(own) == 2 for own in kinds(partition("--clients=4", "--by=shards")))
    assert "local_training_3.json  60" in partition.said
    assert all(
        len(own) == 1 for own in kinds(partition("--clients=8", "--by=shards", "--shards=1"))
    )
    skewed = kinds(partition("--clients=4", "--by=dirichlet", "--alpha=0.01", "--min-rows=40"))
    assert min(own.total() for own in skewed) >= 40
    assert sum(map(len, skewed)) < 14
    alike = kinds(partition("--clients=4", "--by=dirichlet", "--alpha=1000"))
    assert all(6 <= own[category] <= 9 for own in alike for category in "abcdefgh")


def test_spreadsheet_with_other_spellings_of_a_category_is_split_alike(partition, tmp_path):
    lines = [
        "My rows",
        "Ask;Reply;Topic ",
        "a;1;Open QA",
        "b;2;chat",
        "",
        "c;3; open  qa",
        "d;4;Chat",
    ]
    (tmp_path / "rows.csv").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    options = ("--clients=2", "--by=shards", "--shards=1", "--column=topic")
    files = partition(*options, data=tmp_path / "rows.csv")
    asked = {"".join(row["Ask"] for row in files[f"local_training_{n}"]) for n in range(2)}
    assert asked == {"ac", "bd"}


@pytest.mark.parametrize(
    "options, rows, message",
    [
        ("--clients=241", ROWS, "240 rows are too few"),
        ("--by=shards --column=categroy", ROWS, 'Did you mean "category"?'),
        ("--by=shards", [ROWS[0], ROWS[1] | {"category": None}], ':2: "category" must name one'),
        ("--by=dirichlet --alpha=0.01 --min-rows=24", ROWS, "none of 1,000 draws"),
        ("--by=dirichlet --alpha=nan", ROWS, "must be a number above 0"),
        ("--test-size=240", ROWS, "holds out all"),
        ("--test-size=2.5", ROWS, "whole number"),
        ("", [ROWS[0], "text"], "rows.jsonl:2: a row must be an object"),
        ("", [], "has no rows"),
    ],
)
def test_mistake_is_named_and_nothing_is_written(partition, tmp_path, options, rows, message):
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    partition(*options.split(), data=data, code=2)
    assert message in partition.said
    assert list(tmp_path.iterdir()) == [data]


def test_earlier_partition_is_neither_mixed_in_nor_lost(partition, tmp_path):
    (tmp_path / "out").mkdir()
    files = partition("--clients=5", output=tmp_path / "out")
    assert partition("--clients=3", output=tmp_path / "out", code=2) == files


def test_only_the_rows_of_a_slice_are_shared_out(partition):
    assert partition("--split=train[10%:20%]", "--clients=2")["global_training"] == ROWS[24:48]
    assert "rows 25 to 48" in partition.said


def test_each_value_of_a_column_is_a_client_and_the_draw_is_recorded(partition, tmp_path):
    names = ["North", "north ", "../up", "up", "..", "Süd/Ost"]
    rows = [row | {"site": names[n % 6]} for n, row in enumerate(ROWS)]
    data, output = tiny.write_jsonl(tmp_path / "sites.jsonl", rows), tmp_path / "out"
    options = "--by=column", "--column=site", "--test-per-category=10", "--seed=7"
    files = partition(*options, data=data, output=output)
    sizes = {name.removeprefix("local_training_"): len(own) for name, own in files.items()}
    clients = {"north": 70, "up": 30, "up-2": 30, "client": 30, "süd_ost": 30}
    assert sizes == clients | {"global_test": 50, "global_training": 190}
    assert {row["site"] for row in files["local_training_north"]} == {"North", "north "}
    record = yaml.safe_load((output / "partition.yaml").read_text())
    assert (record["options"]["seed"], record["options"]["clients"]) == (7, 5)
    assert record["files"]["local_training_north.json"] == {"rows": 70, "categories": {"North": 70}}
