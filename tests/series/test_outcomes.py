import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from launcher.config.series import Retrain
from launcher.series import outcomes


@pytest.fixture
def server(monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.server.posts.append((self.path, body))
            self.send_response(self.server.answers.pop(0))
            self.end_headers()

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.posts, server.url = [], f"http://127.0.0.1:{server.server_port}/hunter2"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


OUTCOME = outcomes.Outcome(event="promoted", text="$(date) <b>", series="/s", current="run-0001")


def test_webhook_is_tried_again_and_a_command_gets_the_text_as_text(server, tmp_path):
    server.answers = [503, 200]
    notify = {"run": 'echo "$LAUNCHER_TEXT" > said', "folder": tmp_path}
    assert outcomes.tell(OUTCOME, Retrain(webhook=server.url, notify=notify)) == []
    assert server.posts == [("/hunter2", OUTCOME.model_dump())] * 2
    assert (tmp_path / "said").read_text() == "$(date) <b>\n"


def test_failing_messengers_only_warn_and_are_never_shown_or_stored(server):
    server.answers = [404]
    settings = Retrain(webhook=server.url, notify="exit 3 # hunter2")
    webhook, command = outcomes.tell(OUTCOME, settings)
    assert "HTTP 404" in webhook
    assert "failed (3)" in command
    assert "hunter2" not in webhook + command + settings.model_dump_json()
