import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import xxhash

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


def test_a_folders_test_file_is_not_trained_on(bench):
    for name in ("train", "latest", "test"):
        bench.file(texts(name), f"data/{name}.jsonl")
    folder = str(bench.folder / "data")
    _, _, data = bench.pin(folder, eval=folder)
    sides = [(file.side, file.path.stem) for file in data.files]
    assert sides == [("train", "latest"), ("train", "train"), ("eval", "test")]
    assert "left out: test.jsonl" in data.notes[0]


@pytest.mark.parametrize(
    ("trained", "held_out"),
    [
        ("data", "test"),
        ("train_test/train", "train_test/test"),
        ("train_test/data", "train_test/dev"),
        ("test/train", "train/test"),
        ("train_test_train", "train_test_test"),
        ("eval/train/0", "eval/test/0"),
    ],
)
def test_a_files_own_name_decides_its_split_before_its_folders(bench, trained, held_out):
    for name in (trained, held_out):
        bench.file(texts(name), f"data/{name}.jsonl")
    folder = str(bench.folder / "data")
    assert bench.rows(folder, eval=folder) == [trained, held_out]
    assert bench.pin(folder)[2].notes[0].endswith(f"left out: {held_out}.jsonl")
    assert bench.pin(f"{folder}/**/*.jsonl")[2].notes[0].endswith(f"too: {held_out}.jsonl")


def test_a_folder_of_only_held_out_names_is_taken_as_it_is(bench):
    bench.file(texts("a"), "data/test.jsonl")
    assert bench.rows(str(bench.folder / "data")) == ["a"]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ({"path": "trian.jsonl"}, 'no such file or folder. Did you mean "train.jsonl"?'),
        ({"path": "*.csv"}, "matches no"),
        ({"path": "sheet.xlsx"}, "told by the file's ending"),
        ({"path": "train.jsonl", "split": "test"}, "so it has no split"),
        ({"path": "train.jsonl", "revision": "v1"}, "so it has no revision"),
        ({"path": "", "split": "dev"}, 'no file is named for the split "dev"'),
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


OLD, NEW = "a" * 40, "b" * 40
REVISIONS = {"main": NEW, "v1": OLD, OLD: OLD, NEW: NEW}
SPLITS = [{"split": "train", "path": "en/a-*"}, {"split": "test", "path": ["en/b-*"]}]
CARDS = {
    "org/plain": (["data/train-0.jsonl", "data/test-0.jsonl", "README.md"], []),
    "org/subsets": (
        ["en/a-0.jsonl", "en/a-1.jsonl", "en/b-0.jsonl", "de/x.jsonl"],
        [{"config_name": "en", "data_files": SPLITS}, {"config_name": "de", "data_dir": "de"}],
    ),
    "org/gated": (["train.jsonl"], []),
}


class Hub(BaseHTTPRequestHandler):
    """Each file holds one row: its commit's first letter and its name."""

    def do_GET(self):
        parts = unquote(urlsplit(self.path).path).removeprefix("/api").split("/")[2:]
        name, revision, file = "/".join(parts[:2]), [*parts[3:], "main"][0], "/".join(parts[4:])
        if name not in CARDS:
            return self.reply(404, {"X-Error-Code": "RepoNotFound"})
        if revision not in REVISIONS:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        commit, (files, configs) = REVISIONS[revision], CARDS[name]
        if not file:
            siblings = [{"rfilename": file} for file in files]
            card = {"configs": configs}
            return self.reply(200, {}, id=name, sha=commit, siblings=siblings, cardData=card)
        if name == "org/gated" and self.headers["Authorization"] != "Bearer made-up":
            return self.reply(403, {"X-Error-Code": "GatedRepo"})
        tag = xxhash.xxh3_128_hexdigest((commit + file).encode())
        return self.reply(200, {"X-Repo-Commit": commit, "ETag": tag}, text=f"{commit[0]} {file}")

    do_HEAD = do_GET

    def reply(self, status, headers, **content):
        body = json.dumps(content).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    from huggingface_hub import constants

    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.delenv("HF_TOKEN", raising=False)
    yield server
    server.shutdown()
    server.server_close()


def test_a_hub_data_set_is_fetched_by_split_subset_and_revision(bench, hub):
    assert bench.rows("org/plain", eval="org/plain") == [
        "b data/train-0.jsonl",
        "b data/test-0.jsonl",
    ]
    old = {"path": "org/plain", "revision": "v1", "split": "test"}
    assert bench.rows(old) == ["a data/test-0.jsonl"]
    assert OLD in bench.pin(old)[2].notes[0]
    english = {"path": "org/subsets", "subset": "en"}
    assert bench.rows(english, eval=english) == [f"b en/{n}.jsonl" for n in ("a-0", "a-1", "b-0")]
    assert bench.rows({"path": "org/subsets", "subset": "de"}) == ["b de/x.jsonl"]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("org/none", "neither a file or folder nor a data set"),
        ("org/subsets", "its subsets are en, de"),
        ({"path": "org/plain", "revision": "v9"}, 'has no revision "v9"'),
        ({"path": "org/subsets", "subset": "en", "split": "tets"}, 'Did you mean "test"'),
    ],
)
def test_a_wrong_hub_source_is_refused_with_its_cause(bench, hub, source, expected):
    with pytest.raises(InputError, match=expected):
        bench.pin(source)


def test_a_continued_run_keeps_its_commit_when_the_branch_moves(bench, hub, monkeypatch):
    config, _, earlier = bench.pin("org/plain")
    monkeypatch.setitem(REVISIONS, "main", OLD)
    assert sources.locate(config, earlier).fingerprints == earlier.fingerprints
    assert sources.locate(config).fingerprints != earlier.fingerprints


def test_a_gated_data_set_needs_the_token(bench, hub, monkeypatch):
    with pytest.raises(InputError, match="is gated"):
        bench.pin("org/gated")
    monkeypatch.setenv("HF_TOKEN", "made-up")
    assert bench.rows("org/gated") == ["b train.jsonl"]


def test_without_the_hub_only_what_was_fetched_whole_is_used(bench, hub, monkeypatch):
    files = bench.pin("org/plain")[2].files
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert bench.pin("org/plain")[2].files == files
    with pytest.raises(InputError, match="could not be fetched"):
        bench.pin({"path": "org/plain", "split": "test"})
