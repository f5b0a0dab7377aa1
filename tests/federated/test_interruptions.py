"""Stops, strangers' files and renamed ones."""

import shutil
import time

import pytest
import torch

from launcher.distributed.control import Control
from launcher.errors import RunError
from launcher.federated.store import FederationOrigin, Store
from launcher.federated.team import Team
from tests.federated.runs import CLIENTS, assert_same, client, new_run, train
from tests.federated.stops import WEIGHTS, stop, written
from tests.ranks import on_ranks
from tests.training.runs import adapter, column

pytestmark = pytest.mark.ranks

SETTINGS = {"federated": {"rounds": 2, "local_epochs": 2, "proximal_mu": 5}}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, llama):
    run = new_run(tmp_path_factory.mktemp("unbroken"), llama, **SETTINGS)
    train(run)
    return run


def test_run_stopped_anywhere_resumes_under_any_engine_and_repeats_no_step(
    tmp_path, llama, unbroken, capsys
):
    run = new_run(tmp_path, llama, **SETTINGS)
    saved = stop(run, "rounds/0/adapter", "checkpoints/round-1-*/0", "rounds/1/clients/1")
    assert saved[0] == 0 < saved[1] < client(run, 1, "0").steps < saved[2]
    finished = written(run)
    saved += stop(run, "checkpoints/round-2-*/*", ranks=2)
    assert saved[2] < 12 < saved[3] < 24
    train(run, engine="fsdp", ranks=2)
    assert_same(run, unbroken)
    assert finished and finished.items() < written(run).items()
    printed = capsys.readouterr().out.splitlines()
    assert len([line for line in printed if "  step " in line]) == 24
    assert not list(run.checkpoints.iterdir())


def test_files_of_an_earlier_round_or_run_are_not_used(tmp_path, llama, unbroken, capsys):
    run = new_run(tmp_path / "ours", llama, **SETTINGS)
    other = new_run(tmp_path / "other", llama, train={"learning_rate": 1e-2}, **SETTINGS)
    stop(run, "rounds/1/clients/0")
    train(other)
    # That run began with the very same adapter.
    torch.testing.assert_close(*(adapter(one.rounds.adapter(0)) for one in (run, other)))
    shutil.copytree(other.rounds.clients(1) / "2", run.rounds.clients(1) / "2")
    shutil.copytree(other.rounds.clients(1) / "2", run.rounds.clients(1) / "7")
    shutil.copytree(other.rounds.folder(2), run.rounds.folder(2))
    shutil.rmtree(run.rounds.clients(2) / "0")
    shutil.copytree(run.rounds.clients(1) / "0", run.rounds.clients(2) / "0")
    shutil.copy(other.rounds.clients(1) / "0" / WEIGHTS, run.rounds.clients(1) / "0")
    train(run)
    assert_same(run, unbroken)
    said = capsys.readouterr().out
    assert said.count("was not trained in this round of this run") == 5
    assert said.count("does not match its checksum") == 1
    assert len(list(run.rounds.path.glob("unused/*"))) == 6


def test_damaged_global_adapter_is_made_again_from_its_clients(tmp_path, llama, unbroken):
    run = new_run(tmp_path, llama, **SETTINGS)
    stop(run, "rounds/2/clients/0")
    finished = written(run)
    (run.rounds.adapter(1) / WEIGHTS).write_bytes(b"")
    train(run)
    assert_same(run, unbroken)
    assert finished.items() < written(run).items()


@pytest.mark.parametrize("names", ["abc", "123"], ids=["new names", "each other's names"])
def test_renaming_the_clients_files_before_a_resume_changes_nothing(
    tmp_path, llama, unbroken, names
):
    run = new_run(tmp_path, llama, **SETTINGS)
    stop(run, "rounds/2/clients/1")
    finished = written(run)
    shutil.rmtree(tmp_path / "clients")
    new_run(tmp_path, llama, dict(zip(names, CLIENTS.values(), strict=True)), **SETTINGS)
    train(run)
    assert_same(run, unbroken)
    assert finished.items() < written(run).items()


def test_run_that_stored_no_names_keeps_its_steps_when_files_are_renamed(tmp_path, llama, unbroken):
    run = new_run(tmp_path, llama, **SETTINGS)
    stop(run, "rounds/2/clients/0")
    run.write("federation", FederationOrigin(lineage=Store(run).origin()))
    shutil.rmtree(tmp_path / "clients")
    new_run(tmp_path, llama, dict(zip("abc", CLIENTS.values(), strict=True)), **SETTINGS)
    train(run)
    for key in ("step", "loss"):
        assert column(run, key) == pytest.approx(column(unbroken, key), abs=1e-4)


def _one_is_late(world, works):
    control = Control()
    team = Team(world, control, patience=30 if works else 0.5)
    for _ in range(10 if works else 600) if world.rank else []:
        time.sleep(0.1)
        if works:
            team.heartbeat()
    before = control.progress
    team.meet("here")
    return control.progress - before


def test_waiting_rank_keeps_beating_but_does_not_wait_for_ever():
    assert on_ranks(2, _one_is_late, True)[0] > 1
    with pytest.raises(RunError, match="finished no step"):
        on_ranks(2, _one_is_late, False)
