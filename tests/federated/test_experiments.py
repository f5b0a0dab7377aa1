"""From one config to a paper's figure: more rounds, a sweep, and scores of single adapters."""

import csv
import json
import statistics

import pytest

from launcher.runs.folder import RunFolder
from tests.federated.runs import assert_same
from tests.federated.test_commands import federation

pytestmark = pytest.mark.ranks

SETTINGS = {"aggregation": "fedadam", "local_eval_size": 1, "rounds": 4, "schedule": "constant"}


def test_four_rounds_extended_to_six_are_six(tmp_path, llama):
    run = federation(tmp_path / "four", llama, federated=SETTINGS, merge=True)
    six = federation(tmp_path / "six", llama, federated=SETTINGS | {"rounds": 6})
    run.submit(), six.submit()
    earlier = (run.path / "merged/model.safetensors").read_bytes()
    more = run.config, "federated.rounds=6"
    assert "give `submit --extend`" in run.cli("submit", *more, code=2)
    assert "train.steps: was" in run.cli("submit", *more, "--extend", "train.steps=1", code=2)
    assert "has done 4" in run.cli("submit", run.config, "--extend", "federated.rounds=3", code=2)
    run.cli("submit", *more, "--extend")
    assert_same(RunFolder(run.path), RunFolder(six.path), tolerance=0)
    assert (run.path / "merged/model.safetensors").read_bytes() != earlier
    status = run.status()
    assert (status["state"], status["round"], status["planned_rounds"]) == ("completed", 6, 6)
    assert list(status["clients"]) == ["0", "1", "2"]
    assert "own eval loss" in run.cli("status", run.path)

    def score(folder):
        said = run.cli("evaluate", run.path / folder, "evaluate.generate=0", "--json")
        return json.loads(said)["metrics"]["candidate"]["loss"]

    second = status["rounds"][2]["eval_loss"]
    assert score("rounds/2/adapter") == pytest.approx(second, abs=1e-5)
    assert score("rounds/2/clients/1") != pytest.approx(second, abs=1e-3)
    refusal = run.cli("evaluate", run.path / "rounds/2/clients/7", code=2)
    assert "That round's clients are 0, 1, 2." in refusal
    run.cli("report", run.path, "--figures", tmp_path / "figures")
    assert '<section id="clients">' in (run.path / "report.html").read_text()
    lines = (tmp_path / "figures/training-loss.csv").read_text().splitlines()
    assert [line.split(",")[0] for line in lines] == ["round", *"123456"]


@pytest.mark.slow
def test_a_sweep_gives_a_figure_by_round_and_a_table_by_client(tmp_path, llama):
    grid = {"federated.aggregation": ["fedavg", "local"], "train.seed": [0, 1]}
    settings = {"rounds": 2, "local_eval_size": 1}
    sweep = {"grid": grid, "metric": "client_worst_loss"}
    run = federation(tmp_path, llama, federated=settings, sweep=sweep)
    run.cli("submit", run.config)
    trials = [RunFolder(path) for path in run.path.glob("trials/*")]
    last = [t.rounds.record(2) for t in trials if t.config().federated.aggregation == "fedavg"]
    losses = [record.evaluation["eval_loss"] for record in last]

    found = json.loads(run.cli("compare", run.path, "--json"))["federations"]
    [ours] = (one for one in found if one["settings"] == {"federated.aggregation": "fedavg"})
    assert ours["rounds"][2]["std"]["eval_loss"] == statistics.stdev(losses) > 0
    own = statistics.fmean(record.by_client["1"]["eval_loss"] for record in last)
    assert ours["clients"]["1"]["mean"]["eval_loss"] == own
    shown = run.cli("compare", run.path)
    assert "eval_loss by client" in shown and f"{own:.4f} ± " in shown

    figures = tmp_path / "figures"
    for _ in range(2):
        run.cli("report", run.path, "--figures", figures)
    assert f"{own:.4f} ± " in (run.path / "report.html").read_text()
    assert (figures / "held-out-loss-by-round.pdf").read_bytes().startswith(b"%PDF")
    rows = list(csv.reader((figures / "held-out-loss-by-round.csv").open()))
    mean, std = statistics.fmean(losses), statistics.stdev(losses)
    assert ["fedavg", "2", str(mean), str(std), "2"] in rows
    (figures / "caption.tex").write_text("Mine.")
    assert "Name a new folder" in run.cli("report", run.path, "--figures", figures, code=2)
