import json
from contextlib import nullcontext
from unittest.mock import Mock

import pytest

from launcher.config.loading import load
from launcher.data import prepare, rows, sources
from launcher.data.cache import Prepared
from launcher.errors import InputError, RunError
from launcher.runs.folder import RunFolder
from launcher.stages import execute, table
from launcher.training import trackers
from tests import tiny

LONG = {"prompt": "Q", "completion": "A" * 2000}


@pytest.fixture
def large(project, monkeypatch):
    """Data whose last row, too long and also held out, lies beyond every sample."""
    for module, limit in ((sources, "LARGE"), (rows, "_CHECKED"), (prepare, "_SAMPLE")):
        monkeypatch.setattr(module, limit, 1000)
    tiny.write_jsonl(project / "train.jsonl", [*tiny.rows(99), LONG])
    tiny.write_jsonl(project / "eval.jsonl", [LONG])
    with (project / "run.yaml").open("a") as config:
        config.write("  max_length: 1024\n")
    return project


def test_prepare_counts_and_checks_all_rows(large, command):
    code, out, err = command("prepare", "run.yaml", "data.eval=eval.jsonl", "--json")
    result = json.loads(out)
    assert (code, result["exact"], result["examples"], result["truncated"]) == (0, True, 99, 2)
    assert "1 of 100 training rows have the prompt of a held-out row" in result["warnings"][-1]
    assert "Tokenizing: " in err

    tiny.write_jsonl(large / "train.jsonl", [*tiny.rows(99), {"messages": []}])
    code, _, err = command("prepare", "run.yaml")
    assert code == 2
    assert "train.jsonl:100: " in err


def test_the_prepare_stage_logs_what_the_sample_missed(large, command, monkeypatch):
    # Training is beside the point, and would take most of the time.
    monkeypatch.setattr(trackers, "following", Mock(side_effect=RunError("no training")))
    command("submit", "run.yaml", "data.eval=eval.jsonl")
    log = (large / "run/logs/prepare.log").read_text()
    assert log.startswith("Tokenizing: ")
    assert "99 examples to train on, 1 held out" in log
    *_, truncated, overlap = json.loads(command("status", "run", "--json")[1])["warnings"]
    assert truncated.endswith("train.jsonl:100.")
    assert overlap.startswith("1 of 100 training rows")


def test_alpaca_is_the_template_even_beside_a_folder_of_that_name(project):
    (project / "alpaca").mkdir()
    (project / "own.jinja").write_text(tiny.CHATML)
    for name, text in (("alpaca", None), ("own.jinja", tiny.CHATML)):
        config = load(project / "run.yaml", [f"data.template={name}"]).config
        assert sources.locate(config).template == text


@pytest.mark.parametrize("cached", [False, True])
def test_changed_file_stops_the_prepare_stage_only_without_its_tokens(
    large, command, monkeypatch, cached
):
    def meanwhile(run):
        if cached:
            prepare.prepare(run.config(), run.plan().model, run.plan().data)
        tiny.write_jsonl(large / "train.jsonl", tiny.rows(5))
        raise RunError("still in the queue")

    monkeypatch.setattr(execute, "_check_unchanged", meanwhile)
    command("submit", "run.yaml")
    with nullcontext() if cached else pytest.raises(InputError, match="has changed since"):
        table.spec("prepare").work(run := RunFolder(large / "run"))
        assert len(Prepared(run.plan().data.cache).train) > 5
