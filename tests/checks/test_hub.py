import hashlib
import json
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from huggingface_hub import constants
from safetensors.numpy import save, save_file

from launcher.errors import InputError
from launcher.models import hub

FIRST, SECOND = "1" * 40, "2" * 40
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


class Hub(BaseHTTPRequestHandler):
    """Holds owner/open, and owner/gated for the token `granted`."""

    def do_GET(self):
        parts = self.path.partition("?")[0].removeprefix("/api/models").split("/")[1:]
        _, name, action, revision, *file = (
            [*parts, "revision", "main"] if len(parts) == 2 else parts
        )
        commit = {"main": self.server.main, FIRST: FIRST, SECOND: SECOND}.get(revision)
        if name not in ("open", "gated"):
            return self.send(401, error="RepoNotFound")
        if not commit:
            return self.send(404, error="RevisionNotFound")
        if action == "revision":
            siblings = [{"rfilename": path} for path in FILES]
            return self.send(200, {"id": f"owner/{name}", "sha": commit, "siblings": siblings})
        if action == "tree":
            sizes = {path: {"size": len(body), "oid": digest(body)} for path, body in FILES.items()}
            return self.send(200, [{"type": "file", "path": p, **s} for p, s in sizes.items()])
        if name == "gated" and self.headers["Authorization"] != "Bearer granted":
            return self.send(401, error="GatedRepo")
        return self.send(200, FILES["/".join(file)], commit)

    do_HEAD = do_GET

    def send(self, status, body=b"", commit="", error=""):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", digest(body))
        self.send_header("X-Repo-Commit", commit)
        self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        self.server.requests += 1


def digest(body):
    return hashlib.sha1(body).hexdigest()


@pytest.fixture
def server(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.main, server.requests = FIRST, 0
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("HF_TOKEN", raising=False)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def files(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_only_needed_files_are_fetched_and_the_weights_can_wait(server):
    assert "part-1.safetensors" not in files(hub.pin("owner/open", weights=False).path)
    pinned = hub.pin("owner/open")
    assert pinned.revision == FIRST
    assert files(pinned.path) == NEEDED


def test_a_pinned_commit_outlasts_a_move_of_the_branch(server):
    first = hub.pin("owner/open")
    server.main = SECOND
    assert hub.pin("owner/open").fingerprint != first.fingerprint
    assert hub.pin("owner/open", SECOND, earlier=first).revision == SECOND
    requests = server.requests
    assert hub.pin("owner/open", earlier=first) == first
    assert server.requests == requests


def test_a_cached_model_needs_no_hub(server, monkeypatch):
    first = hub.pin("owner/open")
    requests = server.requests
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        assert hub.pin("owner/open") == first
        with pytest.raises(InputError, match="HF_HUB_OFFLINE"):
            hub.pin("owner/gated")
    assert server.requests == requests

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
    monkeypatch.setattr("launcher.models.files.HASHED_WHOLE", 1000)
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
