import os
from pathlib import Path

import pytest

from launcher.data import sources
from launcher.errors import InputError
from tests import tiny


def texts(*words):
    return [{"text": word} for word in words]


def test_globs_and_folders_give_their_files_in_natural_order(bench):
    for name in ("part10", "part2", "deeper/part1", ".ipynb_checkpoints/part2"):
        bench.file(texts(name), f"data [1]/{name}.jsonl")
    bench.file("Not data.", "data [1]/README.md")
    assert bench.rows(f"{bench.folder}/data [1]/part*") == ["part2", "part10"]
    assert bench.rows(f"{bench.folder}/data [1]") == ["deeper/part1", "part2", "part10"]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ({"path": "trian.jsonl"}, 'no such file or folder. Did you mean "train.jsonl"?'),
        ({"path": "*.csv"}, "matches no"),
        ({"path": "sheet.xlsx"}, "told by the file's ending"),
        ({"path": "train.jsonl", "split": "test"}, "so it has no split"),
        ({"path": "train.jsonl", "revision": "v1"}, "so it has no revision"),
        ({"path": "", "split": "trian"}, 'Did you mean "train"?'),
        ({"path": "", "subset": "en"}, "has no subsets"),
        ({"path": "train.jsonl", "split": "train[5:]"}, "has none of its 1 rows"),
        ({"path": "train.jsonl", "split": "train[1.5:]"}, "Write a slice as"),
        ({"path": "train.jsonl[:5]"}, 'split: "train[:5]"'),
    ],
)
def test_a_source_that_gives_no_rows_is_refused(bench, source, expected):
    bench.file(texts("a"), "train.jsonl")
    bench.file("", "sheet.xlsx")
    with pytest.raises(InputError) as error:
        bench.pin(source | {"path": str(bench.folder / source["path"])})
    assert str(error.value).startswith("data.train: ")
    assert expected in str(error.value)


def test_the_cache_follows_content_tokenizer_and_settings_and_nothing_else(bench):
    def cache(path, **data):
        return bench.pin(path, **data)[2].cache

    bench.use(tiny.tokenizer())
    path, template = bench.file(tiny.rows(3)), bench.file(tiny.CHATML, "t.jinja")
    first = cache(path)
    assert cache(bench.file(tiny.rows(3)), shuffle=False) == first
    others = [
        cache(bench.file(tiny.rows(4))),
        cache({"path": path, "weight": 2}),
        cache(path, eval=path),
        cache(path, eval_size=1),
        cache(path, max_length=9),
        cache(path, long_rows="drop"),
        cache(path, train_on_prompt=True),
        cache(path, columns={"text": "prompt"}),
        cache(path, template="alpaca"),
        cache(path, template=template),
        cache(path, template=bench.file(tiny.CHATML + " ", "t.jinja")),
    ]
    bench.use(tiny.tokenizer(tiny.CHATML + " "))
    others.append(cache(path))
    bench.new_tokens = ["<new>"]
    others.append(cache(path))
    assert len({first, *others}) == len(others) + 1


def test_the_cache_lies_under_hf_home(bench, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(bench.folder / "home"))
    assert bench.pin(bench.file(texts("a")), cache=None)[2].cache.parent.match("home/launcher")


def test_a_queued_job_notices_changed_content_but_not_a_touch(bench):
    path = Path(bench.file(texts("a")))
    _, _, data = bench.pin(str(path))
    os.utime(path, (1, 1))
    sources.verify(data)
    tiny.write_jsonl(path, texts("b"))
    with pytest.raises(InputError, match=f"{path.name}: has changed"):
        sources.verify(data)
    path.unlink()
    with pytest.raises(InputError, match="No such file"):
        sources.verify(data)
