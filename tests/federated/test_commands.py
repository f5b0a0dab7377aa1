"""Federations through the command line: here, on the test cluster, and on FedIT's own files."""

import json
import shutil
import signal
import time

import pytest

from launcher.cli.app import main
from launcher.runs.folder import RunFolder
from tests import tiny
from tests.driver import Run
from tests.federated.runs import CLIENTS, assert_same, write_clients

pytestmark = pytest.mark.ranks

TWO_NODES = {"nodes": 2, "partition": "batch", "cpus_per_task": 1}


def federation(folder, model, cluster=None, clients=CLIENTS, **sections):
    settings = {
        "data": {"train": str(write_clients(folder / "clients", clients)), "eval": None},
        "federated": {"rounds": 2, "local_epochs": 8},
    }
    return Run(folder, model, cluster, steps=None, **settings | sections)


@pytest.fixture(scope="module")
def one_process(tmp_path_factory, llama):
    run = federation(tmp_path_factory.mktemp("one"), llama)
    run.submit()
    return run


@pytest.mark.slurm
@pytest.mark.parametrize(
    "engine, preempted",
    [
        ("auto", False),
        pytest.param("auto", True, marks=pytest.mark.slow),
        pytest.param("zero3", False, marks=pytest.mark.slow),
        pytest.param("zero3", True, marks=pytest.mark.slow),
    ],
)
def test_two_nodes_end_as_one_process(tmp_path, llama, cluster, one_process, engine, preempted):
    run = federation(tmp_path, llama, cluster, engine={"type": engine}, slurm=TWO_NODES, merge=True)
    folder = RunFolder(run.path)
    run.submit()
    if preempted:
        run.wait(lambda: list(folder.rounds.clients(1).glob("[0-9]")), "a client to finish")
        # Held still, so that the run cannot end before Slurm gets round to it.
        run.signal(0, signal.SIGSTOP)
        run.preempt()
        run.wait(lambda: run.state() == "pending", "the requeue")
        assert run.attempts()[0]["fault"]["message"] == "preempted"
        assert folder.saved_step() not in (0, 32, 64)
    run.wait_for_end("merge")
    assert_same(folder, RunFolder(one_process.path))
    print("distance", run.distance_from(one_process))
    logs = [
        "".join(path.read_text() for path in run.path.glob(f"logs/*.rank-{rank}.log"))
        for rank in (0, 1)
    ]
    steps = [log.count(", client ") for log in logs]
    assert sum(steps) == 64
    assert all(steps) == (engine == "auto")
    status = run.status()
    assert (status["state"], status["step"], status["steps"]) == ("completed", 64, 64)
    assert (folder.merged / "config.json").exists()


def test_status_shows_each_round_and_its_loss(one_process):
    status = one_process.status()
    lines = [line for line in one_process.lines() if "eval_loss" in line]
    assert (status["round"], status["planned_rounds"]) == (2, 2)
    assert [(one["round"], one["eval_loss"]) for one in status["rounds"]] == [
        (number, line["eval_loss"]) for number, line in enumerate(lines)
    ]
    assert status["eval_loss"] == lines[2]["eval_loss"] < lines[0]["eval_loss"]
    shown = one_process.cli("status", one_process.path)
    assert f"round 2    of 2, 3 clients, eval loss {status['eval_loss']:.4f}" in shown
    refusal = one_process.cli("submit", one_process.config, "federated.aggregation=svd", code=2)
    assert "federated.aggregation: was fedavg and is now svd" in refusal


@pytest.mark.parametrize("folder", ["rounds/1/adapter", "rounds/1/clients/0"])
def test_a_round_is_merged_with_the_runs_tokenizer(folder, one_process, tmp_path, capsys):
    marked = shutil.copytree(one_process.path, tmp_path / "run")
    (marked / "adapter/chat_template.jinja").write_text("{{ messages[0].content }}")
    with pytest.raises(SystemExit, match="0"):
        main(["merge", str(marked / folder), "--output", str(tmp_path / "out"), "--json"])
    assert json.loads(capsys.readouterr().out)["state"] == "completed"
    assert (tmp_path / "out/chat_template.jinja").read_text() == "{{ messages[0].content }}"


@pytest.mark.slow
def test_waiting_for_a_long_client_is_no_hang_but_a_frozen_one_is(tmp_path, llama):
    run = federation(
        tmp_path,
        llama,
        clients={"0": tiny.rows(600), "1": tiny.rows(1)},
        train={"batch_size": 1, "hang_timeout": "4s", "checkpoint_steps": 5, "retries": 1},
        federated={"rounds": 1, "local_epochs": 100},
        engine={"ranks_per_node": 2},
    )
    folder, process = RunFolder(run.path), run.launch("submit", run.config)
    run.wait(lambda: folder.rounds.steps_saved() == 100, "the short client")
    time.sleep(10)
    assert [attempt["fault"] for attempt in run.attempts()] == [None]
    # More hangs than retries: each attempt has saved something, though it finished no client.
    for attempt in (1, 2, 3):
        run.wait(lambda n=attempt: len(run.attempts()) == n, "the next attempt")
        saved = folder.saved_step()  # Not sooner: a rank that is woken for its stack trains on.
        run.wait(lambda before=saved: folder.saved_step() > before + 5, "a checkpoint")
        if attempt < 3:
            working = int(", client 0" in folder.rank_log(attempt, 1).read_text())
            run.signal(working, signal.SIGSTOP)
    run.cli("cancel", run.path)
    run.finish(process, code=1)
    assert [attempt["fault"]["kind"] for attempt in run.attempts()] == ["hang", "hang", "stop"]


@pytest.mark.slow
def test_fedit_folder_trains_as_it_is(tmp_path, llama, real_data):
    data = {"train": str(real_data / "fedit"), "template": "alpaca", "train_on_prompt": True}
    run = federation(tmp_path, llama, data=data, federated={"rounds": 1, "fedit_layout": True})
    assert run.submit()["rounds"][1]["clients"] == ["0", "1", "2", "3"]
    assert len(list(run.path.glob("fedit/0/local_output_*/pytorch_model.bin"))) == 4
