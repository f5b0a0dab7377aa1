"""Cards, and `push` against a hub on loopback."""

import base64
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import ModelCard, constants

from launcher.api.reporting import PlainReporter
from launcher.api.workflows.push import push
from launcher.artifacts import hub
from launcher.artifacts.findable import hub_name
from launcher.errors import InputError, RunError
from tests.using.conftest import in_plain_peft
from tests.using.test_predict import run_snippet

pytestmark = pytest.mark.ranks

TOKEN = "hf_" + "q" * 34


@pytest.mark.parametrize("name", ["adapter", "merged"])
def test_a_result_has_a_card_and_its_template_for_older_readers(
    tuned, base, name, monkeypatch, capsys
):
    folder = tuned.path / name
    card, settings = (
        ModelCard.load(folder / "README.md"),
        json.loads((folder / "tokenizer_config.json").read_text()),
    )
    assert settings["chat_template"] == (folder / "chat_template.jinja").read_text()
    assert card.data.pipeline_tag == "text-generation"
    assert "/tmp" not in card.content
    assert str(tuned.path.parent) not in card.content
    assert f"| {tuned.status()['eval_loss']:.4f} |" in card.text
    assert "use_rslora: true" in card.text
    [expected] = in_plain_peft(base, tuned.path / "adapter", ["Hello!"], 64)
    assert run_snippet(folder, monkeypatch, capsys) == expected + "\n"


def test_a_folder_is_named_as_the_hub_names_it(base, tmp_path):
    snapshot = tmp_path / "models--my-lab--small-1.5" / "snapshots" / ("a" * 40)
    assert hub_name(hub.pin(str(shutil.copytree(base, snapshot)))) == ("my-lab/small-1.5", "a" * 40)
    clone = shutil.copytree(base, tmp_path / "clone")
    assert hub_name(hub.pin(str(clone))) is None
    assert hub_name(hub.pin(str(clone)), "me/stated") == ("me/stated", None)
    (clone / ".git").mkdir()
    (clone / ".git/config").write_text(
        f"[remote]\n\turl = https://me:{TOKEN}@huggingface.co/a/b.git\n"
    )
    assert hub_name(hub.pin(str(clone))) == ("a/b", None)


class WritableHub(BaseHTTPRequestHandler):
    """One repository. Weights go through Git LFS."""

    def do_GET(self):
        state = self.server
        files = [{"rfilename": name} for name in state.files]
        self.send({"id": "me/mine", "private": state.private, "sha": "1" * 40, "siblings": files})

    def do_PUT(self):
        self.server.blobs[self.path[1:]] = self.rfile.read(int(self.headers["Content-Length"]))
        self.send({})

    def do_POST(self):
        state, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        asked = [json.loads(line) for line in body.splitlines()]
        if self.path.endswith("validate-yaml"):
            return self.send({})
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.send({"error": "Invalid credentials"}, 401)
        if self.path.endswith("repos/create"):
            exists = state.private is not None
            wanted = asked[0].get("private") or asked[0].get("visibility") == "private"
            state.private = state.private if exists else wanted
            return self.send({"url": f"{state.address}/me/mine"}, 409 if exists else 200)
        if "/preupload/" in self.path:
            modes = {True: "lfs", False: "regular"}
            files = [
                {"path": p, "uploadMode": modes[p.endswith(".safetensors")], "shouldIgnore": False}
                for p in (one["path"] for one in asked[0]["files"])
            ]
            return self.send({"files": files})
        if self.path.endswith("objects/batch"):
            objects = [
                one | {"actions": {"upload": {"href": f"{state.address}/{one['oid']}"}}}
                for one in asked[0]["objects"]
            ]
            return self.send({"objects": objects})
        if state.refuses:
            return self.send({"error": "Quota exceeded"}, 400)
        for kind, value in ((one["key"], one["value"]) for one in asked[1:]):
            if kind == "deletedFile":
                del state.files[value["path"]]
            else:
                content = state.blobs.get(value.get("oid")) or base64.b64decode(value["content"])
                state.files[value["path"]] = content
        state.commits += 1
        return self.send({"commitUrl": f"{state.address}/me/mine/commit/2", "commitOid": "2" * 40})

    def send(self, body, status=200):
        self.send_response(status)
        self.send_header("Content-Length", len(content := json.dumps(body).encode()))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def remote(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), WritableHub) as server:
        server.address = f"http://127.0.0.1:{server.server_port}"
        vars(server).update(files={}, blobs={}, private=None, commits=0, refuses=False)
        monkeypatch.setattr(constants, "ENDPOINT", server.address)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def pushed(path, **options):
    return push(path, "me/mine", PlainReporter(), **options)


def test_an_adapter_goes_private_in_one_commit_with_nothing_else(tuned, remote, tmp_path):
    run = shutil.copytree(tuned.path, tmp_path / "run")
    own = {path.name for path in (run / "adapter").iterdir()} - {".manifest"}
    shutil.copy(tuned.config.with_name("train.jsonl"), run / "adapter")
    assert pushed(run, dry_run=True).files == sorted(own)
    assert remote.private is None

    done = pushed(run, base="my-lab/small")
    assert (remote.private, remote.commits, done.private) == (True, 1, True)
    assert remote.files.keys() == own
    weights = "adapter_model.safetensors"
    assert remote.files[weights] == (run / "adapter" / weights).read_bytes()
    assert not any(b"/tmp" in content for content in remote.files.values())
    assert (
        json.loads(remote.files["adapter_config.json"])["base_model_name_or_path"] == "my-lab/small"
    )
    card = ModelCard(remote.files["README.md"].decode())
    assert card.data.base_model == "my-lab/small"
    assert 'path = "me/mine"' in card.text

    with pytest.raises(InputError, match=r"another model's adapter_"):
        pushed(run / "merged")
    pushed(run / "merged", replace=True)
    assert "model.safetensors" in remote.files
    assert remote.files.keys().isdisjoint({weights, "adapter_config.json", "merge_report.json"})
    assert not any(b"/tmp" in content for content in remote.files.values())


def test_a_merge_is_not_uploaded_for_an_adapter_that_is_gone(tuned, tmp_path):
    run = shutil.copytree(tuned.path, tmp_path / "run", ignore=lambda *_: ["adapter"])
    for path in (run, run / "adapter", run / "export" / "gguf"):
        with pytest.raises(InputError, match=r"is gone|does not exist|The run has: none"):
            pushed(path, dry_run=True)


def test_a_public_repository_needs_to_be_asked_for(tuned, remote, capsys):
    remote.private = False
    with pytest.raises(InputError, match="exists and is public"):
        pushed(tuned.path)
    assert not (remote.files or remote.blobs)
    assert not pushed(tuned.path, public=True).private
    assert "Give --base" in capsys.readouterr().err


def test_a_refusal_names_its_cause_and_not_the_token(tuned, remote, monkeypatch):
    remote.refuses = True
    with pytest.raises(RunError, match="no commit was made: Quota exceeded"):
        pushed(tuned.path)
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    with pytest.raises(InputError, match="does not let you write") as refusal:
        pushed(tuned.path)
    assert "hf_wrong" not in str(refusal.value)
