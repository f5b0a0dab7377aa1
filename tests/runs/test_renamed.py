"""Records of earlier formats keep the values of their renamed fields."""

import json

import pytest

from launcher.runs import stored
from launcher.runs.plan import Plan
from launcher.series.folder import Series
from launcher.series.history import History
from tests.training import runs


def earlier_history():
    entry = {
        "name": "run-0001",
        "why": "it is the first run",
        "inputs": {"data": "d", "base": "b", "settings": "s", "judging": "j"},
        "against": None,
        "outcome": "promoted",
        "failures": [
            {"submission": 1, "text": "a node failed", "told": True},
            {"submission": 2, "text": "the disk was full", "told": False},
        ],
        "in_vain": 2,
        "told": "promoted",
    }
    return {"format": 1, "runs": [entry], "shares": {"25": 0.25}}


def test_a_history_keeps_its_values_and_is_written_in_the_new_format(tmp_path):
    file, series = tmp_path / "series.json", Series(tmp_path)
    file.write_text(json.dumps(earlier_history()))
    assert series.damage is None
    with series.editing() as history:
        (entry,) = history.runs
    assert entry.inputs.evaluation == "j"
    assert (entry.notified, entry.without_progress) == ("promoted", 2)
    assert [failure.notified for failure in entry.failures] == [True, False]
    assert history.shares == {25: 0.25}
    assert json.loads(file.read_text())["format"] == 2
    assert series.history() == history


@pytest.mark.parametrize("entries", [None, "text", [3], [{"inputs": [], "failures": 1}]])
def test_a_malformed_history_counts_as_damaged(tmp_path, entries):
    (file := tmp_path / "series.json").write_text(json.dumps({"format": 1, "runs": entries}))
    assert stored.read(file, History) is None


def test_a_plan_keeps_its_values(tmp_path, llama):
    run = runs.new_run(tmp_path, llama)
    expected = run.plan()
    expected.size.fused_mlps = True
    earlier = expected.model_dump(mode="json") | {"format": 1}
    earlier["size"]["lean"] = earlier["size"].pop("fused_mlps")
    run.record_file("plan").write_text(json.dumps(earlier))
    assert Plan.model_validate_json(run.record_file("plan").read_bytes()) == expected
    assert run.plan().format == 2
