import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from launcher.config.series import RetrainConfig
from launcher.retrain import outcomes, webhook
from launcher.series.folder import Series
from launcher.series.history import Inputs, RunEntry
from tests import damage


@pytest.fixture
def server(monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.server.posts.append((self.path, body))
            self.server.headers = self.headers
            self.send_response(self.server.answers.pop(0) if self.server.answers else 200)
            self.send_header("Location", "/moved")
            self.send_header("Retry-After", self.server.retry_after)
            self.end_headers()

        def do_GET(self):
            self.send_response(200)
            self.end_headers()

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.posts, server.url = [], f"http://127.0.0.1:{server.server_port}/hunter2"
        server.answers, server.retry_after, server.waits = [], "", []
        clock = SimpleNamespace(time=time.time, sleep=server.waits.append)
        monkeypatch.setattr(webhook, "time", clock)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


OUTCOME = outcomes.Outcome(event="promoted", text="$(date) <b>", series="/s", current="run-0001")


def test_webhook_is_tried_again_and_a_command_gets_the_text_as_text(server, tmp_path):
    server.answers = [503, 200]
    notify = {"run": 'echo "$LAUNCHER_TEXT" > said', "folder": tmp_path}
    assert outcomes.notify(OUTCOME, RetrainConfig(webhook=server.url, notify=notify)) == []
    assert server.posts == [("/hunter2", OUTCOME.model_dump())] * 2
    assert (tmp_path / "said").read_text() == "$(date) <b>\n"


def test_failing_messengers_only_warn_and_are_never_shown_or_stored(server):
    server.answers = [404]
    settings = RetrainConfig(webhook=server.url, notify="exit 3 # hunter2")
    webhook, command = outcomes.notify(OUTCOME, settings)
    assert "HTTP 404" in webhook
    assert "failed (3)" in command
    assert "hunter2" not in webhook + command + settings.model_dump_json()


@pytest.mark.parametrize(
    ("url", "form"),
    [
        ("https://hooks.slack.com/services/T/B/x", "slack"),
        ("https://hooks.slack.com/triggers/T/1/x", "json"),
        ("https://Discord.com/api/webhooks/1/x?thread_id=2", "discord"),
        ("https://canary.discordapp.com:443/api/webhooks/1/x/slack", "slack"),
        ("https://prod-1.westus.logic.azure.com:443/workflows/x", "teams"),
        ("https://a.b.environment.api.powerplatform.com/powerautomate/x", "teams"),
        ("https://firm.webhook.office.com/webhookb2/x", "teams"),
        ("https://chat.googleapis.com/v1/spaces/x/messages?key=y", "google_chat"),
        ("https://discord.com.invalid/api/webhooks/1/x", "json"),
        ("https://relay.invalid/chat.googleapis.com/x", "json"),
    ],
)
def test_the_host_chooses_the_body(url, form):
    assert webhook.format_of(url) == form  # Nothing is sent.


def test_each_service_gets_the_body_that_it_shows(server):
    def posted(form, text="a <!channel> & <users/all>"):
        outcome = OUTCOME.model_copy(update={"text": text})
        assert (
            outcomes.notify(outcome, RetrainConfig(webhook=server.url, webhook_format=form)) == []
        )
        return server.posts[-1][1]

    assert posted("slack")["text"] == "a &lt;!channel&gt; &amp; &lt;users/all&gt;"
    assert posted("google_chat") == {"text": "a <!channel> & < users/all>"}
    discord = posted("discord", "@everyone " + "🙂" * 3000)
    assert len(discord["content"].encode("utf-16-le")) <= 2 * 2000
    assert discord["allowed_mentions"] == {"parse": []}
    (attachment,) = posted("teams", "done")["attachments"]
    assert attachment["contentType"] == "application/vnd.microsoft.card.adaptive"
    assert attachment["content"]["body"][0]["text"] == "done"
    assert server.headers["User-Agent"].startswith("launcher/")


def test_a_login_in_the_url_is_sent_as_basic_authentication(server):
    assert (
        outcomes.notify(OUTCOME, RetrainConfig(webhook=server.url.replace("//", "//me:a%40b@")))
        == []
    )
    assert server.headers["Authorization"] == "Basic bWU6YUBi"


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
def test_a_redirect_is_not_taken_for_delivery(server, status):
    server.answers = [status]
    (warning,) = outcomes.notify(OUTCOME, RetrainConfig(webhook=server.url))
    assert "redirect" in warning
    assert len(server.posts) == 1


def test_retry_after_is_waited_for_as_seconds_or_as_a_date(server):
    for server.retry_after in ("30", formatdate(time.time() + 30, usegmt=True)):
        server.answers = [429]
        assert outcomes.notify(OUTCOME, RetrainConfig(webhook=server.url)) == []
    assert server.waits == [30, pytest.approx(30, abs=10)]


@pytest.fixture
def series(tmp_path):
    series, inputs = (
        Series(tmp_path / "series"),
        Inputs(data="", base="", settings="", evaluation=""),
    )
    with series.editing() as history:
        for name in ("run-0001", "run-0002"):
            entry = RunEntry(name=name, why="", inputs=inputs, against=None, outcome="promoted")
            history.runs.append(entry)
    return series


def retrain(series, settings):
    return len(outcomes.untold(series)), len(outcomes.deliver(series, settings))


def runs_posted(server):
    return [body["run"] for _, body in server.posts]


def test_the_next_retrain_delivers_what_failed_and_nothing_else(server, series, tmp_path):
    settings = RetrainConfig(
        webhook=server.url, notify={"run": "cat >> notified", "folder": tmp_path}
    )
    server.answers = [404, 200]
    assert retrain(series, settings) == (2, 1)
    assert b"hunter2" not in b"".join(damage.contents(series.path).values())
    assert [retrain(series, settings), retrain(series, settings)] == [(0, 0)] * 2
    assert runs_posted(server) == ["run-0001", "run-0002", "run-0001"]
    assert len((tmp_path / "notified").read_text().splitlines()) == 2


def test_a_long_retry_after_holds_across_retrains(server, series, monkeypatch):
    settings = RetrainConfig(webhook=server.url)
    server.answers, server.retry_after = [429], "3600"
    assert [retrain(series, settings), retrain(series, settings)] == [(2, 1), (0, 0)]
    assert (runs_posted(server), server.waits) == (["run-0001"], [])
    monkeypatch.setattr(outcomes, "time", SimpleNamespace(time=lambda: time.time() + 3601))
    retrain(series, settings)
    assert runs_posted(server) == ["run-0001", "run-0001", "run-0002"]


def test_retrains_at_once_send_each_outcome_once(server, series):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(retrain, [series] * 8, [RetrainConfig(webhook=server.url)] * 8))
    assert runs_posted(server) == ["run-0001", "run-0002"]


def test_a_damaged_outbox_is_reported_and_set_aside(server, series):
    outcomes.untold(series)
    damage.zero_inside(series.path / ".outbox.json")
    assert [retrain(series, RetrainConfig(webhook=server.url)) for _ in range(2)] == [(0, 0)] * 2
    ((_, body),) = server.posts
    assert "may not have been sent" in body["text"]
    assert len(list(series.path.glob("*.damaged"))) == 1
