"""A hub on loopback, which can behave as mirrors and busy servers do."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

FIRST, SECOND = "1" * 40, "2" * 40


def other_name(commit):
    """What a mirror's file headers call the commit."""
    return "f" + commit[1:]


class Hub(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}
        """By name and commit, the files' contents."""
        self.branches = {"main": FIRST}
        self.gated = set()
        """Names whose files need the token `granted`."""
        self.mirror = False
        """It lists only by branch, has other commits in its headers, and sends no error codes."""
        self.api = True
        self.files_by_commit = True
        self.page = 1000
        """The length of a page of the tree, and of the whole list of siblings."""
        self.before = lambda method, path: None
        """Called for each request. It may return a status and headers to answer with."""
        self.requests = []

    def add(self, name, files, commits=(FIRST, SECOND)):
        self.repositories.setdefault(name, {}).update(dict.fromkeys(commits, files))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        hub.requests.append(url.path)
        if refusal := hub.before(self.command, url.path):
            return self.send(*refusal)
        path = url.path.removeprefix("/api").removeprefix("/models").removeprefix("/datasets")
        if path.count("/") in (1, 3):  # what clients ask beside files and lists
            return self.send(404)
        owner, name, *rest = map(unquote, path.split("/")[1:])
        name, (action, revision, *file) = f"{owner}/{name}", rest or ("revision", "main")
        if action != "resolve" and not hub.api:
            return self.send(404)
        if name not in hub.repositories:
            return self.fail(401, "RepoNotFound")
        commit = hub.branches.get(revision, revision)
        by_commit = hub.files_by_commit if action == "resolve" else not hub.mirror
        if commit not in hub.repositories[name] or (commit == revision and not by_commit):
            return self.fail(404, "RevisionNotFound")
        files, file = hub.repositories[name][commit], "/".join(file)
        if action == "revision":
            siblings = [{"rfilename": path} for path in files][: hub.page]
            return self.send(200, {}, {"id": name, "sha": commit, "siblings": siblings})
        if action == "tree":
            return self.tree(url, {p: body for p, body in files.items() if p.startswith(file)})
        if name in hub.gated and self.headers["Authorization"] != "Bearer granted":
            return self.fail(401, "GatedRepo")
        headers = {"X-Repo-Commit": other_name(commit) if hub.mirror else commit}
        if file not in files:
            return self.fail(404, "EntryNotFound", headers)
        return self.send(200, headers | {"ETag": digest(files[file])}, files[file])

    do_HEAD = do_GET

    def tree(self, url, files):
        start = int(parse_qs(url.query).get("cursor", [0])[0])
        end = start + self.server.page
        link = {"Link": f'<{self.server.address}{url.path}?cursor={end}>; rel="next"'}
        entries = [
            {"type": "file", "path": path, "size": len(body), "oid": digest(body)}
            for path, body in files.items()
        ]
        self.send(200, link if end < len(files) else {}, entries[start:end])

    def fail(self, status, code, headers=()):
        if self.server.mirror:
            return self.send(404)
        return self.send(status, {"X-Error-Code": code, **dict(headers)})

    def send(self, status, headers=(), body=b""):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


def digest(body):
    return hashlib.sha1(body).hexdigest()


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.fixture
def server(tmp_path, monkeypatch):
    """The hub of this process, with an empty cache."""
    from huggingface_hub import constants

    with Hub() as hub:
        template = hub.address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", hub.address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("HF_TOKEN", raising=False)
        threading.Thread(target=hub.serve_forever, args=[0.01]).start()
        yield hub
        hub.shutdown()
