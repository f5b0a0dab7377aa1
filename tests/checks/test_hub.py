import json
import os
import shutil

import numpy as np
import pytest
from huggingface_hub import constants, hf_hub_download, snapshot_download
from safetensors.numpy import save, save_file

from launcher.artifacts import hub
from launcher.errors import InputError
from launcher.runs.folder import RunFolder
from tests import hub as loopback
from tests.driver import Run
from tests.hub import FIRST, SECOND, other_name
from tests.hub import contents as files

WEIGHTS = save({"weight": np.ones(4, np.float32)})
NEEDED = {
    "config.json": b"{}",
    "tokenizer.json": b"{}",
    "model.safetensors.index.json": b'{"weight_map": {"weight": "part-1.safetensors"}}',
    "part-1.safetensors": WEIGHTS,
}
FILES = NEEDED | dict.fromkeys(
    ["pytorch_model.bin", "consolidated.safetensors", "onnx/config.json", "a.gguf"], b"unneeded"
)


POOLING = {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}
MODULES = {
    "modules.json": json.dumps([POOLING, {"path": "2_Dense"}]).encode(),
    "1_Pooling/config.json": b'{"pooling_mode_cls_token": true}',
    "2_Dense/model.safetensors": WEIGHTS,
}
MIRRORS = {
    "other commits in its headers": {"mirror": True},
    "files only by branch": {"mirror": True, "files_by_commit": False},
    "no API": {"api": False},
    "files by branch and nothing else": {"mirror": True, "files_by_commit": False, "api": False},
}

empty = loopback.server


@pytest.fixture
def server(empty):
    for name in ("owner/open", "owner/gated"):
        empty.add(name, FILES)
    empty.add("owner/encoder", FILES | MODULES)
    empty.gated.add("owner/gated")
    return empty


@pytest.fixture(params=MIRRORS)
def mirror(server, request):
    vars(server).update(MIRRORS[request.param])
    return server


@pytest.fixture
def pauses(monkeypatch):
    pauses = []
    monkeypatch.setattr("launcher.artifacts.repository.sleep", pauses.append)
    return pauses


def test_only_needed_files_are_fetched_and_the_weights_can_wait(server):
    assert "part-1.safetensors" not in files(hub.pin("owner/open", weights=False).path)
    pinned = hub.pin("owner/open")
    assert pinned.revision == FIRST
    assert files(pinned.path) == NEEDED


def test_a_pinned_commit_outlasts_a_move_of_the_branch(server):
    first = hub.pin("owner/open")
    server.branches["main"] = SECOND
    assert hub.pin("owner/open").fingerprint != first.fingerprint
    assert hub.pin("owner/open", SECOND, earlier=first).revision == SECOND
    server.requests.clear()
    assert hub.pin("owner/open", earlier=first) == first
    assert not server.requests


def test_a_cached_model_needs_no_hub(server, monkeypatch):
    first = hub.pin("owner/open")
    server.requests.clear()
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        assert hub.pin("owner/open") == first
        with pytest.raises(InputError, match="HF_HUB_OFFLINE"):
            hub.pin("owner/gated")
    assert not server.requests

    server.shutdown()
    server.server_close()
    assert hub.pin("owner/open") == first
    (first.path / "part-1.safetensors").unlink()
    with pytest.raises(InputError, match=r"not complete in the cache .* could not be fetched"):
        hub.pin("owner/open")


def test_a_gated_model_asks_for_a_token_and_takes_it(server, monkeypatch):
    with pytest.raises(InputError, match=r"^model.name: owner/gated is gated, and no token is set"):
        hub.pin("owner/gated")
    monkeypatch.setenv("HF_TOKEN", "denied")
    with pytest.raises(InputError, match="your token has no access"):
        hub.pin("owner/gated")
    monkeypatch.setenv("HF_TOKEN", "granted")
    assert files(hub.pin("owner/gated").path) == NEEDED


def test_a_wrong_name_revision_or_kind_is_told_apart(server):
    with pytest.raises(InputError, match="neither a folder nor on the hub"):
        hub.pin("owner/opn")
    with pytest.raises(InputError, match='has no revision "v2"'):
        hub.pin("owner/open", "v2")
    with pytest.raises(InputError, match=r"^adapter.init_from: .* is not a PEFT adapter"):
        hub.pin("owner/open", adapter=True, key="adapter.init_from")


def test_a_mirror_that_serves_files_is_enough(mirror, monkeypatch):
    code = {
        "config.json": b'{"auto_map": {"AutoModel": "modeling.Model"}}',
        "modeling.py": b"from .layers import Layer",
        "layers.py": b"",
    }
    mirror.add("owner/encoder", FILES | MODULES | code)
    first = hub.pin("owner/encoder", weights=False)
    assert hub.pin("owner/encoder", first.revision).path == first.path
    assert files(first.path) == NEEDED | MODULES | code
    assert hub.pin("owner/encoder", FIRST if mirror.api else None).path == first.path
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert hub.pin("owner/encoder", modules=True) == first


@pytest.mark.parametrize("moment", ["modules.json", "tokenizer.json", "part-1.safetensors"])
def test_a_branch_that_moves_in_mid_download_gives_no_mixture(mirror, moment):
    versions = {
        FIRST: NEEDED | MODULES,
        SECOND: {name: body + b" " for name, body in NEEDED.items()}
        | {"part-1.safetensors": save({"weight": np.zeros(4, np.float32)})},
    }
    mirror.repositories["owner/open"] = versions

    def move(method, path):
        if path.endswith(moment) and (method == "GET" or moment == "modules.json"):
            mirror.branches["main"] = SECOND

    mirror.before = move
    pinned = hub.pin("owner/open")
    assert files(pinned.path) == versions[pinned.revision[1] * 40]
    for snapshot in pinned.path.parent.iterdir():
        assert files(snapshot).items() <= versions[snapshot.name[1] * 40].items()


def test_a_resumed_run_gets_its_own_commit_or_none(mirror):
    first = hub.pin("owner/open", weights=False)
    mirror.branches["main"] = SECOND
    if mirror.mirror:
        with pytest.raises(InputError, match=first.revision):
            hub.pin("owner/open", earlier=first)
    else:
        assert hub.pin("owner/open", earlier=first) == first


def cache_as_transformers_does(name, revision=None):
    for file in NEEDED:
        hf_hub_download(name, file, revision=revision)


@pytest.mark.parametrize("revision", [None, FIRST])
def test_a_partly_cached_model_is_completed_or_refused(server, revision):
    cache_as_transformers_does("owner/encoder", revision)
    server.before = lambda *_: (429, {"Retry-After": 900})
    with pytest.raises(InputError, match=r"in 900 seconds.* but not modules.json"):
        hub.pin("owner/encoder", revision, modules=True)
    assert files(hub.pin("owner/encoder", revision).path) == NEEDED
    limited = server.before
    server.before = lambda *_: None
    pinned = hub.pin("owner/encoder", revision)
    assert files(pinned.path) == NEEDED | MODULES
    (pinned.path / "1_Pooling/config.json").unlink()
    server.before = limited
    with pytest.raises(InputError, match="rate limit"):
        hub.pin("owner/encoder", revision)


def test_what_other_tools_cached_is_found_offline(server, monkeypatch):
    snapshot_download("owner/open")
    snapshot_download("owner/encoder", ignore_patterns="modules.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert hub.pin("owner/open", modules=True).revision == FIRST
    with pytest.raises(InputError, match="not complete in the cache"):
        hub.pin("owner/encoder")


@pytest.mark.parametrize(
    ("token", "status", "headers", "cause"),
    [
        ("stale", 401, {}, "401. The token in HF_TOKEN is invalid"),
        ("narrow", 403, {"X-Error-Message": "No gated."}, r"403 \(No gated\). The token in HF_"),
        ("", 403, {}, "403. No token is set"),
        ("", 429, {"RateLimit": '"resolvers";r=0;t=240'}, "Try again in 240 seconds"),
        ("", 503, {}, "answered 503"),
    ],
)
def test_a_refusal_names_its_cause(server, monkeypatch, pauses, token, status, headers, cause):
    monkeypatch.setenv("HF_TOKEN", token)
    server.before = lambda _, path: "/resolve/" in path and (status, headers)
    with pytest.raises(InputError, match=cause) as error:
        hub.pin("owner/open")
    assert "network" not in str(error.value)
    assert sum(pauses) < 10


def test_a_short_rate_limit_is_waited_out(server, pauses):
    server.before = lambda *_: not pauses and (429, {"Retry-After": 20})
    assert files(hub.pin("owner/open").path) == NEEDED
    assert pauses == [20]


@pytest.mark.ranks
def test_a_run_trains_and_merges_through_a_mirror(server, llama, tmp_path, monkeypatch):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # it keeps its first address
    server.mirror = True
    server.add("owner/llama", files(llama))
    for loader in (AutoModelForCausalLM, AutoTokenizer):
        loader.from_pretrained("owner/llama")
    run = Run(tmp_path, "owner/llama", steps=2, merge=True)
    home = tmp_path / "empty"
    run.environment |= {
        "HF_ENDPOINT": server.address,
        "HF_HOME": str(home),
        "HF_HUB_CACHE": str(home / "hub"),
        "HF_HUB_OFFLINE": "0",
    }
    assert run.submit("--wait")["state"] == "completed"
    assert (run.path / "merged" / "model.safetensors").is_file()
    assert RunFolder(run.path).plan().model.revision == other_name(FIRST)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "base").mkdir()
    for name, body in NEEDED.items():
        (tmp_path / "base" / name).write_bytes(body)
    return tmp_path / "base"


def test_a_fingerprint_follows_content_and_not_place_or_time(folder, tmp_path):
    fingerprints = [hub.pin(str(folder)).fingerprint]
    copy = shutil.copytree(folder, tmp_path / "copy")
    os.utime(copy / "config.json", (0, 0))
    (copy / "README.md").write_text("Notes")
    assert hub.pin(str(copy)).fingerprint == fingerprints[0]
    for name, body in {
        "config.json": b'{"a": 1}',
        "tokenizer.json": b'{"a": 1}',
        "chat_template.jinja": b"x",
        "part-1.safetensors": save({"weight": np.zeros(4, np.float32)}),
    }.items():
        (copy / name).write_bytes(body)
        fingerprints.append(hub.pin(str(copy)).fingerprint)
    assert len(set(fingerprints)) == 5


def test_sampling_a_large_file_sees_a_change_of_any_one_tensor(folder, monkeypatch):
    monkeypatch.setattr("launcher.artifacts.files.HASHED_WHOLE", 1000)
    tensors = {f"t{n}": np.zeros(8 if n % 2 else 500_000, np.float32) for n in range(6)}
    fingerprints = set()
    for name in tensors:
        save_file(tensors | {name: tensors[name] + 1}, folder / "part-1.safetensors")
        fingerprints.add(hub.pin(str(folder)).fingerprint)
    save_file(tensors, folder / "part-1.safetensors")
    assert len(fingerprints | {hub.pin(str(folder)).fingerprint}) == 7


@pytest.mark.parametrize(
    ("name", "body", "cause"),
    [
        ("part-1.safetensors", WEIGHTS[:-1], "is cut short"),
        ("part-1.safetensors", b"", "is cut short"),
        ("part-1.safetensors", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("part-1.safetensors", None, "part-1.safetensors is missing"),
        ("model.safetensors.index.json", None, "has no weights"),
        ("config.json", b"{", "config.json is not valid JSON"),
        ("config.json", None, "has no config.json"),
    ],
    ids=range(7),
)
def test_a_broken_folder_is_refused_with_its_cause(folder, name, body, cause):
    (folder / name).unlink() if body is None else (folder / name).write_bytes(body)
    with pytest.raises(InputError, match=cause):
        hub.pin(str(folder))
