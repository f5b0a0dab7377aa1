"""How often a real controller is asked. The clock is simulated, so that hours pass in a moment."""

import json
from types import SimpleNamespace

import pytest

from launcher.api import progress
from launcher.api.reporting import PlainReporter
from launcher.runs.records import StageRecord
from launcher.stages import cancelling, waiting
from tests.runs.recorded import command
from tests.stages.queued import job_of

pytestmark = pytest.mark.slurm


@pytest.fixture
def clock(monkeypatch):
    def sleep(seconds):
        clock.now += seconds

    clock = SimpleNamespace(now=0.0, sleep=sleep, monotonic=lambda: clock.now)
    for module in (waiting, progress, cancelling):
        monkeypatch.setattr(module, "time", clock)
    return clock


def test_an_hour_of_waiting_takes_twenty_questions(login, cluster, clock):
    run = login.to(cluster).queued()
    login.calls()
    assert progress.follow(run, PlainReporter(True), timeout=3600).active
    calls = login.calls()
    assert set(calls) == {"squeue"} and 12 <= len(calls) <= 20


@pytest.mark.parametrize("news", ["record", "log"])
def test_news_in_the_folder_is_seen_at_once(login, cluster, clock, news):
    run = login.to(cluster).queued()
    watch = waiting.Watch(run)
    cluster.run("scancel", job_of(run))
    assert watch.look().active
    if news == "record":
        run.write("train", StageRecord(state="failed"))
    else:
        run.stage_log("train").write_text("error: entry 1 of slurm.setup failed\n")
    assert not watch.look().active


def test_cancel_waits_two_minutes_with_a_dozen_calls(login, cluster, clock):
    run = login.to(cluster).queued(script="sleep 600")
    login.await_state(job_of(run), "RUNNING")
    login.calls()
    cancelling.cancel(run)
    calls = login.calls()
    assert clock.now == 120 and calls.count("scancel") == 1 and len(calls) <= 12
    login.await_state(job_of(run), "CANCELLED")


def test_a_folder_of_runs_takes_one_call(login, cluster, capsys):
    runs = [login.to(cluster).queued(f"runs/{n}", ("train", "merge")) for n in range(5)]
    login.calls()
    command("status", runs[0].path.parent, "--json")
    assert login.calls() == ["squeue"]
    assert [one["reason"][:7] for one in json.loads(capsys.readouterr().out)] == ["JobHeld"] * 5
