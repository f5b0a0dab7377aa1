"""Folders and hub datasets give the rows that `datasets` gives, or a refusal with its cause."""

import gzip
import io
import json
import os
import subprocess
import sys

import pyarrow.parquet
import pytest
import yaml
from huggingface_hub import constants, snapshot_download

from launcher.config.schema import Config
from launcher.data import rows, sources
from launcher.errors import InputError
from launcher.retrain import snapshot
from launcher.runs.folder import RunFolder
from tests import hub as loopback
from tests.hub import FIRST, SECOND

server = loopback.server


def content(name, count=3, mark=""):
    texts = [{"text": f"{name} {n}{mark}"} for n in range(count)]
    if name.endswith(".parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(texts), file := io.BytesIO())
        return file.getvalue()
    if name.lower().endswith(".csv"):
        return "\n".join(["text", *(row["text"] for row in texts), ""]).encode()
    lines = "".join(json.dumps(row) + "\n" for row in texts).encode()
    return gzip.compress(lines) if name.endswith(".gz") else lines


def files(names, configs=None, **options):
    card = f"---\n{yaml.safe_dump({'configs': configs})}---\n" if configs else "# Rows\n"
    return {name: content(name, **options) for name in names.split()} | {"README.md": card.encode()}


def write(folder, contents):
    for name, body in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(body)
    return str(folder)


def config(folder, train, federated=None, **data):
    data = {"train": train, "cache": folder / "cache", **data}
    return Config(output=folder / "run", model={"name": "tiny"}, data=data, federated=federated)


def texts(data, used_for="train"):
    own = (file for file in data.files if file.side == used_for)
    return [record.value["text"] for file in own for record in rows.records(file)]


def names(data, used_for="train"):
    return list(dict.fromkeys(text.split()[0] for text in texts(data, used_for)))


def reference(folder, source):
    import datasets

    loaded = datasets.load_dataset(
        str(folder),
        source.get("subset"),
        split=source.get("split", "train"),
        cache_dir=folder.parent / "arrow",
    )
    return list(loaded["text"])


@pytest.fixture(autouse=True)
def _no_statistics(monkeypatch):
    """`load_dataset` would report its use to a server."""
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)


def declare(name="default", **splits):
    return {"config_name": name, "data_files": [{"split": s, "path": p} for s, p in splits.items()]}


GSM = " ".join(
    f"{a}/{b}-00000-of-00001.parquet" for a in ("main", "socratic") for b in ("train", "test")
)
GSM_CARD = [declare(n, train=f"{n}/train-*", test=f"{n}/test-*") for n in ("main", "socratic")]
SHARDS = " ".join(f"data/train-0000{n}-of-00006.jsonl" for n in range(6))
LAYOUTS = {
    "a card's test file": ("a.jsonl b.jsonl", [declare(train="a.jsonl", test="b.jsonl")], {}),
    "a card's order": ("a.jsonl test.jsonl", [declare(train=["test.jsonl", "a.jsonl"])], {}),
    "a card's folder": (
        "data/train.jsonl data/test.jsonl old/train.jsonl",
        [{"config_name": "only", "data_dir": "./data"}],
        {},
    ),
    "a subset": (GSM, GSM_CARD, {"subset": "socratic"}),
    "subsets without a card": (GSM, None, {}),
    "evaluation": ("train.jsonl evaluation.jsonl", None, {"split": "train"}),
    "two formats": ("train.jsonl train.parquet", None, {}),
    "raw rows": ("train.jsonl raw/all.jsonl", None, {}),
    "holdout shards": (f"{SHARDS} data/holdout-00000-of-00001.jsonl", None, {}),
    "a split of any name": (f"{SHARDS} data/sft-00000-of-00001.jsonl", None, {"split": "sft"}),
    "folders for splits": ("train/a.jsonl.gz train/b.ndjson dev/a.jsonl", None, {}),
    "no names": ("a.csv b.csv config.json .old/c.csv", None, {}),
    "joined": ("train.jsonl val.jsonl test.jsonl", None, {"split": "train+validation"}),
    "all": ("train.jsonl test.jsonl", None, {"split": "all"}),
    "first rows": (SHARDS, None, {"split": "train[:7]"}),
    "last rows": ("p2.parquet p10.parquet", None, {"split": "train[-4:]"}),
    "shares": (SHARDS, None, {"split": "train[10%:45%]+train[90%:]"}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_folders_and_the_hub_give_the_rows_of_datasets(tmp_path, server, layout):
    listed, card, source = LAYOUTS[layout]
    contents, folder = files(listed, card), tmp_path / "rows"
    local = sources.locate(config(tmp_path, source | {"path": write(folder, contents)}))
    assert loopback.contents(folder) == contents
    assert not server.requests
    assert texts(local) == reference(folder, source)
    for name in listed.split():
        assert name in local.notes[0] or name.startswith((".", "config"))

    server.add("owner/rows", contents)
    server.page = 2
    fetched = sources.locate(config(tmp_path, source | {"path": "owner/rows"}))
    assert texts(fetched) == texts(local)
    cached = loopback.contents(tmp_path / "hub/datasets--owner--rows/snapshots" / FIRST)
    assert "%" in source.get("split", "") or set(cached) == {"README.md", *names(fetched)}


@pytest.mark.parametrize(
    ("listed", "card", "cause"),
    [
        (GSM, GSM_CARD, "its subsets are main, socratic"),
        ("data.jsonl test.jsonl", None, 'has no split "train".* leaves out data.jsonl'),
        ("test.jsonl", None, 'has no split "train", only test'),
        ("Train.jsonl Test.jsonl", None, "Test.jsonl in it, which looks held out"),
        ("a.jsonl holdout-1.jsonl", None, "holdout-1.jsonl in it"),
        ("train_test/train.jsonl train_test/test.jsonl", None, "train_test/test.jsonl in it"),
        ("train_test_train.jsonl train_test_test.jsonl", None, "train_test_test.jsonl in it"),
        ("train-0.jsonl train-1.jsonl.zst", None, "Unpack train-1.jsonl.zst"),
        ("a.txt", None, "holds no JSON.* only .*a.txt"),
        ("a.jsonl", [declare(train="b.jsonl")], "its card names b.jsonl, which is missing"),
        ("a.jsonl", [declare(train="b*")], 'names no JSON.* for the split "train"'),
        ("a.jsonl", [declare(train="http://127.0.0.1:1/a.jsonl")], "outside the dataset"),
        ("a.jsonl", [{"data_files": "a.jsonl"}], r"card \(README.md\) is not valid"),
        ("a.csv", [{"config_name": "few", "nrows": 1}], "leaves out rows with nrows"),
    ],
)
def test_an_ambiguous_folder_is_refused_with_its_cause(tmp_path, listed, card, cause):
    with pytest.raises(InputError, match=f"^data.train: .*{cause}"):
        sources.locate(config(tmp_path, write(tmp_path / "rows", files(listed, card))))


@pytest.mark.parametrize(
    ("listed", "trained", "held_out"),
    [
        ("train.jsonl dev.jsonl test.jsonl", "train.jsonl", "dev.jsonl"),
        ("train.JSONL test.CSV", "train.JSONL", "test.CSV"),
        ("train_train.jsonl eval.jsonl train.log", "train_train.jsonl", "eval.jsonl"),
        ("a.parquet _temporary/0/a.parquet _delta_log/0.json", "a.parquet", "a.parquet"),
    ],
)
def test_each_split_takes_its_files_once(tmp_path, listed, trained, held_out):
    folder = write(tmp_path / "rows", files(listed, count=1))
    data = sources.locate(config(tmp_path, folder, eval=folder))
    assert (texts(data), texts(data, "eval")) == ([f"{trained} 0"], [f"{held_out} 0"])


def test_the_plan_says_what_may_not_be_meant(tmp_path):
    def warnings(path):
        return sources.locate(config(tmp_path, path)).warnings

    def notes(listed, pattern=""):
        folder = write(tmp_path / str(len(listed)), files(listed))
        return " ".join(
            sources.locate(config(tmp_path, folder + pattern)).notes + warnings(folder + pattern)
        )

    assert "new.jsonl (named for no split)" in notes("train.jsonl new.jsonl")
    assert "b.csv (only one format is read)" in notes("a.jsonl b.csv")
    assert "main, socratic are read together" in notes(GSM)
    assert "trained on too: dev_tools.jsonl" in notes("data.jsonl dev_tools.jsonl", "/*")


def test_missing_shards_and_a_glob_over_a_test_file_are_refused_until_they_are_named(tmp_path):
    shards = write(tmp_path / "shards", files(SHARDS.split()[0]))
    both = write(tmp_path / "both", files("data.jsonl test.jsonl")) + "/*.jsonl"
    for path, said in ((shards, "only 1 of the 6 shards"), (both, "test.jsonl too")):
        with pytest.raises(InputError, match=said):
            sources.locate(config(tmp_path, path))
    assert len(sources.locate(config(tmp_path, shards + "/*/*")).files) == 1
    assert len(sources.locate(config(tmp_path, {"path": both, "split": "train"})).files) == 2


def test_a_delta_table_with_removed_files_is_refused(tmp_path):
    log = {"_delta_log/1.json": b'{"remove":{"path":"a.parquet"}}'}
    with pytest.raises(InputError, match="Delta table"):
        sources.locate(config(tmp_path, write(tmp_path / "t", files("a.parquet b.parquet") | log)))


def test_saved_data_sets_and_single_files_can_be_sliced(tmp_path):
    import datasets

    whole = datasets.Dataset.from_dict({"text": list("abcdefghij")})
    datasets.DatasetDict(train=whole, test=whole.select([0])).save_to_disk(tmp_path / "saved")
    whole.to_json(tmp_path / "rows.jsonl")
    for path in ("saved", "saved/train", "rows.jsonl", "*.jsonl"):
        for split, expected in (("train[20%:50%]", "cde"), ("[-2:]", "ij")):
            source = {"path": str(tmp_path / path), "split": split}
            assert texts(sources.locate(config(tmp_path, source))) == list(expected)


def test_a_slice_of_a_large_file_counts_as_small(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "LARGE", 100_000)
    path = write(tmp_path / "rows", files("a.jsonl", count=20_000))
    assert sources.is_large(sources.locate(config(tmp_path, path)))
    assert not sources.is_large(sources.locate(config(tmp_path, {"path": path, "split": "[:50]"})))


def test_a_client_may_have_any_name(tmp_path):
    clients = ["dev-team.jsonl", "north.csv", "team.jsonl", "test-lab.jsonl", "training.jsonl"]
    folder = write(tmp_path / "rows", files(" ".join([*clients, "north_test.jsonl", "test.jsonl"])))
    data = sources.locate(config(tmp_path, folder, federated={}, eval=folder))
    assert names(data) == clients
    assert names(data, "eval") == ["north_test.jsonl", "test.jsonl"]


def test_a_client_that_cannot_be_read_is_not_passed_over(tmp_path):
    folder = write(tmp_path / "rows", files("a.jsonl b.jsonl"))
    (tmp_path / "rows" / "north.jsonl.zst").touch()
    with pytest.raises(InputError, match=r"north\.jsonl\.zst, which may be clients"):
        sources.locate(config(tmp_path, folder, federated={}))


def test_a_snapshot_keeps_slices_and_the_order_of_a_card(tmp_path):
    folder = write(
        tmp_path / "rows", files("a.jsonl b.jsonl", [declare(train=["b.jsonl", "a.jsonl"])])
    )
    prints = set()
    for number, split in enumerate(("train", "train[:4]", "train[:1]+train[2:]", "train[:5]")):
        settings = config(tmp_path, {"path": folder, "split": split})
        data = sources.locate(settings)
        parts = snapshot.parts(data)[0]
        taken = snapshot.take(RunFolder(tmp_path / str(number)), settings.data, parts, [])
        assert texts(sources.locate(settings.model_copy(update={"data": taken.data}))) == texts(
            data
        )
        prints.add(snapshot.fingerprint(data.files, [part.fingerprint() for part in parts]))
    assert len(prints) == 4


def test_datasets_is_imported_only_when_needed_and_torch_never(tmp_path):
    folder = write(tmp_path / "rows", files("train.jsonl test.jsonl"))
    script = """
import sys
from launcher.config.schema import Config
from launcher.data import sources
for text in sys.argv[1:]:
    data = sources.locate(Config.model_validate_json(text), often=True)
    print([file.rows for file in data.files], *{"datasets", "torch"} & set(sys.modules))
"""

    def run(*trains):
        command = [sys.executable, "-c", script]
        command += [config(tmp_path, one).model_dump_json(exclude_unset=True) for one in trains]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    sliced = {"path": folder, "split": "train[:67%]"}
    plain = (f"{folder}/train.jsonl", f"{folder}/tr*")
    assert run(*plain, sliced) == "[None]\n[None]\n[(0, 2)] datasets\n"
    assert run(sliced) == "[(0, 2)]\n"
    write(tmp_path / "rows", files("train.jsonl", count=6))
    assert len(texts(sources.locate(config(tmp_path, sliced), often=True))) == 4


def test_a_run_of_the_first_release_resumes_on_its_files(tmp_path, monkeypatch):
    folder = write(tmp_path / "rows", files("extra.jsonl train.jsonl"))
    settings = config(tmp_path, folder)
    stored = sources.locate(config(tmp_path, f"{folder}/*")).model_dump(exclude={"rules"})
    earlier = sources.PinnedData(**stored)
    monkeypatch.setattr(RunFolder, "config", lambda _: settings)
    plan = RunFolder(settings.output).record_file("plan")
    write(plan.parent, {plan.name: b""})
    for _ in range(2):
        earlier = sources.locate(settings, earlier)
        assert names(earlier) == ["extra.jsonl", "train.jsonl"]
    # A change must still show, so that the run refuses it.
    other = config(tmp_path, {"path": folder, "split": "train[:1]"})
    assert len(texts(sources.locate(other, earlier))) == 1
    write(tmp_path / "rows", files("train-2.jsonl"))
    os.utime(tmp_path / "rows/train-2.jsonl", (2e9, 2e9))
    assert "train-2.jsonl" in names(sources.locate(settings, earlier))


@pytest.fixture(params=[{}, {"mirror": True}, {"mirror": True, "files_by_commit": False}], ids=str)
def versions(server, request):
    vars(server).update(request.param)
    server.add("owner/rows", files(SHARDS), [FIRST])
    server.add("owner/rows", files(f"{SHARDS} data/train-00006-of-00006.jsonl", mark="!"), [SECOND])
    return server


def test_a_resumed_run_keeps_its_commit_when_the_branch_moves(tmp_path, versions):
    settings = config(tmp_path, "owner/rows")
    earlier = sources.locate(settings)
    versions.branches["main"] = SECOND
    assert texts(sources.locate(settings))[0].endswith("!")
    versions.requests.clear()
    assert sources.locate(settings, earlier).files == earlier.files
    assert not versions.requests


@pytest.mark.parametrize("moment", ["/tree/", "README.md", "00003"])
def test_a_branch_that_moves_in_mid_download_gives_no_mixture(tmp_path, versions, moment):
    versions.before = lambda _, path: moment in path and versions.branches.update(main=SECOND)
    found = texts(sources.locate(config(tmp_path, "owner/rows")))
    assert (len(found), sum(text.endswith("!") for text in found)) in ((18, 0), (21, 21))


def test_without_the_hub_only_what_was_fetched_whole_is_used(tmp_path, server, monkeypatch):
    for name in ("ours", "whole", "part"):
        server.add(f"owner/{name}", files("train-1.jsonl train-2.jsonl test.jsonl"))
    expected = texts(sources.locate(config(tmp_path, "owner/ours")))
    snapshot_download("owner/whole", repo_type="dataset")
    snapshot_download("owner/part", repo_type="dataset", ignore_patterns="*-2*")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for name in ("owner/ours", "owner/whole"):
        assert texts(sources.locate(config(tmp_path, name))) == expected
    for source in ("owner/part", {"path": "owner/ours", "split": "test"}):
        with pytest.raises(InputError, match=r"not complete in the cache.*HF_HUB_OFFLINE"):
            sources.locate(config(tmp_path, source))


def test_a_conversion_to_parquet_has_a_folder_for_each_subset(tmp_path, server):
    server.add(
        "owner/rows", files("en/train/0000.parquet en/test/0000.parquet de/train/0000.parquet")
    )
    server.branches["refs/convert/parquet"] = SECOND
    source = {"path": "owner/rows", "revision": "refs/convert/parquet"}
    data = sources.locate(config(tmp_path, source | {"subset": "en"}))
    assert names(data) == ["en/train/0000.parquet"]
    assert SECOND in data.notes[0]
    with pytest.raises(InputError, match="its subsets are de, en"):
        sources.locate(config(tmp_path, source))


@pytest.mark.parametrize(
    ("source", "refusal", "cause"),
    [
        ("owner/none", None, "neither a file or folder nor a dataset"),
        ({"path": "owner/rows", "revision": "v9"}, None, 'has no revision "v9"'),
        ("owner/gated", None, "is gated, and no token is set.*/datasets/owner/gated"),
        ("owner/rows", (403,), "answered 403"),
        ("owner/rows", (429, {"Retry-After": 300}), "in 300 seconds"),
    ],
)
def test_a_refusal_of_the_hub_names_its_cause(tmp_path, server, source, refusal, cause):
    for name in ("owner/rows", "owner/gated"):
        server.add(name, files("train.jsonl"))
    server.gated.add("owner/gated")
    server.before = lambda _, path: "/resolve/" in path and refusal
    with pytest.raises(InputError, match=f"^data.train: .*{cause}"):
        sources.locate(config(tmp_path, source))
