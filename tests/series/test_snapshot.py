import gzip
import json
import random

import numpy as np
import pytest

from launcher.config.schema import Config
from launcher.data import mixing, retrieval, rows, sources
from launcher.data.cache import ROW
from launcher.errors import InputError
from launcher.retrain import snapshot
from launcher.runs.folder import RunFolder
from tests import tiny

ROWS = [{"prompt": f"Größe {n}?", "completion": f'It is "{n}",\nreally.'} for n in range(3)]
HEADER = "\ufeffprompt;completion\r\n".encode()
AS_JSON = [(json.dumps(row, ensure_ascii=False) + "\r\n").encode() for row in ROWS]
AS_CSV = [f'Größe {n}?;"It is ""{n}"",\nreally."\r\n'.encode() for n in range(3)]


def config_for(train):
    return Config.model_validate({"output": "/", "model": {"name": "m"}, "data": {"train": train}})


def frozen(folder, train, name="run", earlier=()):
    config = config_for(train)
    parts, warnings = snapshot.parts(sources.locate(config))
    taken = snapshot.take(RunFolder(folder / name), config.data, parts, list(earlier))
    files = sources.locate(config.model_copy(update={"data": taken.data})).files
    assert [file.fingerprint for file in files] == [part.fingerprint() for part in parts]
    return files, warnings


def read(files):
    return [record.value for file in files for record in rows.records(file)]


@pytest.mark.parametrize(
    ("name", "head", "lines"),
    [("rows.jsonl", b"\xef\xbb\xbf", AS_JSON), ("rows.csv", HEADER, AS_CSV)],
)
def test_file_cut_at_any_byte_gives_only_whole_rows(tmp_path, name, head, lines):
    start, path = head + lines[0], tmp_path / name
    for length in range(len(rest := b"".join(lines[1:])) + 1):
        path.write_bytes(start + rest[:length])
        files, warnings = frozen(tmp_path, str(path), f"run-{length}")
        # A JSON object shows its own end. A table's row needs its line break.
        slack = 2 if name.endswith("jsonl") else 1
        whole = 1 + sum(length >= len(b"".join(lines[1:n])) - slack for n in (2, 3))
        assert read(files) == ROWS[:whole], length
        assert bool(warnings) == (
            0 < length < len(lines[1]) - slack or (len(lines[1]) < length < len(rest) - slack)
        ), length


def test_line_break_after_a_whole_last_row_is_no_change(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text(json.dumps(ROWS[0]))
    (before,), _ = frozen(tmp_path, str(path), "before")
    path.write_text(json.dumps(ROWS[0]) + "\n")
    (after,), _ = frozen(tmp_path, str(path), "after", [before])
    assert after.path.samefile(before.path)


def test_files_that_do_not_grow_are_copied_whole_and_a_new_empty_one_waits(tmp_path):
    folder = tmp_path / "data [a]"
    folder.mkdir()
    (folder / "1.json").write_text(json.dumps(ROWS[:1], indent=1))
    (folder / "2.jsonl.gz").write_bytes(gzip.compress(AS_JSON[1]))
    (folder / "10.jsonl").write_bytes(AS_JSON[2])
    (folder / "11.jsonl").write_bytes(AS_JSON[0][:9])
    files, _ = frozen(tmp_path, {"path": str(folder), "weight": 2}, "run [b]")
    assert read(files) == ROWS
    assert {file.weight for file in files} == {2}
    with pytest.raises(InputError, match=r"11\.jsonl: has no whole row"):
        frozen(tmp_path, str(folder / "11.jsonl"))


def test_folder_of_classification_rows_keeps_its_meaning(tmp_path):
    folder = tmp_path / "labels-no_in_batch_neg"
    folder.mkdir()
    for name in "ab":
        (folder / f"{name}.jsonl").write_bytes(AS_JSON[0])
    files, _ = frozen(tmp_path, str(folder))
    assert [retrieval.stands_alone(file.path) for file in files] == [True, True]


def test_number_of_held_out_rows_becomes_a_split_that_lasts(tmp_path):
    def held_out(hashes, size):
        table = np.zeros(len(hashes), ROW)
        table["prompt"], table["line"] = hashes, np.arange(len(hashes))
        return {hashes[index] for index in mixing.split(table, [], size)["eval"]}

    path = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.rows(500))
    everything = snapshot.row_hashes(config_for(str(path)), frozen(tmp_path, str(path))[0])
    for count in random.Random(0).sample(range(1, 99), 20):
        first = everything[:100]
        share = snapshot.share_for(count, first)
        assert held_out(first, share) == held_out(first, count)
        assert held_out(everything, share) & set(first) == held_out(first, count)
        assert held_out(everything, count) & set(first) != held_out(first, count) or count < 3


@pytest.mark.parametrize(
    ("task", "row", "changed"),
    [
        ("sft", {"prompt": "p", "completion": "a"}, {"completion": "b"}),
        ("dpo", {"prompt": "p", "chosen": "a", "rejected": "b"}, {"rejected": "c"}),
        ("embedding", {"query": "q", "pos": ["a"], "neg": ["b"]}, {"neg": ["c"]}),
    ],
)
def test_a_row_is_new_if_anything_that_is_trained_on_is(task, row, changed, tmp_path):
    file = tiny.write_jsonl(tmp_path / "rows.jsonl", [row, row | {"note": 1}, row | changed])
    config = Config(output="/", model={"name": "m"}, task={"type": task}, data={"train": str(file)})
    assert len(snapshot.distinct_rows(config, sources.locate(config).files)) == 2
