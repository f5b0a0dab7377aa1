import stat
from pathlib import Path

import pytest
from datasets import Dataset, DatasetDict, concatenate_datasets

from launcher import InputError
from launcher.api.arguments import converted
from launcher.config.loading import load
from launcher.data import formats, rows, sources

ROWS = [{"prompt": f"Say {n}.", "completion": str(n), "id": n} for n in range(2500)]


@pytest.fixture
def config(tmp_path):
    data = {"train": "rows.jsonl", "cache": tmp_path / "cache"}
    return {"output": tmp_path / "run", "model": {"name": "org/base"}, "data": data}


@pytest.fixture
def written(config):
    def write(dataset):
        with converted(config, {"data.train": dataset}) as layers:
            return Path(load(*layers).config.data.train)

    return write


def read(file):
    return [record.value for record in formats.read(Path(file), lambda _: True)]


def test_the_file_holds_the_rows_that_the_user_sees(written):
    dataset = Dataset.from_list(ROWS).map(lambda row: {"completion": f"It is {row['id']}."})
    dataset = dataset.filter(lambda row: row["id"] % 2).shuffle(seed=1)
    assert read(written(dataset)) == list(dataset)
    narrow = dataset.with_format("numpy", columns=["prompt", "completion"])
    assert read(written(narrow)) == list(dataset.remove_columns("id"))
    assert narrow.format["type"] == "numpy"


def test_turns_do_not_gain_the_fields_of_other_turns(written):
    turns = [
        {"role": "user", "content": "Hi", "name": "Ann"},
        {"role": "assistant", "content": "Yo"},
    ]
    assert read(written(Dataset.from_list([{"messages": turns}]))) == [{"messages": turns}]


def test_the_same_rows_are_written_once_however_they_were_made(written):
    whole = Dataset.from_list(ROWS)
    file = written(whole.select(range(1, 2500)))
    before, content = file.stat(), file.read_bytes()
    joined = concatenate_datasets([Dataset.from_list(ROWS[1:7]), Dataset.from_list(ROWS[7:])])
    for same in (joined, whole.filter(lambda row: row["id"])):
        assert written(same) == file
    assert (file.stat().st_ino, file.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)
    assert written(joined.shuffle(seed=0)) != file
    # A run knows its data by the file's bytes, so these must come back after a loss.
    file.write_bytes(content[:100])
    assert written(joined).read_bytes() == content


def test_the_file_is_private(written, tmp_path):
    file = written(Dataset.from_list(ROWS[:3]))
    assert file.parent.parent == tmp_path / "cache"
    assert [stat.S_IMODE(path.stat().st_mode) for path in (file, file.parent)] == [0o600, 0o700]
    assert list(file.parent.iterdir()) == [file]


def test_datasets_stand_wherever_a_path_does(config, tmp_path):
    first, second, third, replaced = (Dataset.from_list([row]) for row in ROWS[:4])
    config["data"] |= {"train": [first, "b.jsonl", {"path": second, "weight": 2}], "eval": replaced}
    with converted(config, {"data.eval": third}) as layers:
        data = load(*layers).config.data
    one, _, two = data.sources("train")
    assert [read(one.path), read(two.path), read(data.eval)] == [[row] for row in ROWS[:3]]
    assert two.weight == 2
    assert len(list(tmp_path.glob("cache/*/*"))) == 3


def test_a_bad_row_is_named_by_the_key_and_its_number(config):
    chats = [[{"role": role, "content": "Hi"} for role in ("user", "assistant")] for _ in range(3)]
    chats[1][1]["role"] = "asistant"
    with (
        pytest.raises(InputError, match=r"<the Dataset in data.train>:2: .*asistant"),
        converted(config, {"data.train": Dataset.from_dict({"messages": chats})}) as layers,
    ):
        settings = load(*layers).config
        rows.check_rows(settings, sources.locate(settings))


@pytest.mark.parametrize(
    ("key", "change", "problem"),
    [
        ("data.train", lambda d: DatasetDict(train=d, test=d), "one of its splits: train, test"),
        ("data.train", lambda d: d.to_iterable_dataset(), "is an IterableDataset"),
        ("data.eval", lambda d: d.with_transform(dict), "Apply it with `map`"),
        ("data.train", lambda d: d.select([]), "without rows"),
        ("model.name", lambda d: d, "only data.train and data.eval"),
    ],
)
def test_what_cannot_be_written_is_refused_by_its_key(config, key, change, problem):
    overrides = {key: change(Dataset.from_list(ROWS[:3]))}
    with pytest.raises(InputError, match=f"^overrides: {key}: .*{problem}"):
        converted(config, overrides).__enter__()
