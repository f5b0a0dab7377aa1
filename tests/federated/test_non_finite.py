"""Clients whose loss or update is not finite, or who learn nothing."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from launcher.distributed.control import Control
from launcher.errors import RunError
from launcher.stages import worker
from tests import tiny
from tests.federated.runs import CLIENTS, client, new_run, train
from tests.federated.stops import WEIGHTS, stop, written
from tests.ranks import on_ranks
from tests.training.runs import adapter, column, use

pytestmark = pytest.mark.ranks

ROUNDS = {"rounds": 2, "proximal_mu": 5}
ALLOWED = ROUNDS | {"leave_out_non_finite": True}
KEY = "set federated.leave_out_non_finite: true"
BAD = [*CLIENTS["2"][:4], {"prompt": "Add # and 1", "completion": "No."}]
WITH_BAD = {"0": CLIENTS["0"], "0a": BAD} | CLIENTS


@pytest.fixture(scope="module")
def poisoned(tmp_path_factory, llama):
    """A model for which any text with a `#` has no finite loss."""
    folder = shutil.copytree(llama, tmp_path_factory.mktemp("poisoned") / "model")
    weights = load_file(folder / "model.safetensors")
    token = AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids("#")
    weights["model.embed_tokens.weight"][token] = torch.inf
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def without_it(tmp_path_factory, llama):
    run = new_run(tmp_path_factory.mktemp("without"), llama, federated=ROUNDS)
    train(run)
    return run


def _failure(world, run):
    with pytest.raises(RunError) as caught:
        worker.train(run, world, Control())
    return str(caught.value)


def failure(run, engine="ddp", ranks=1):
    """What every rank ends with, by itself."""
    use(run, engine)
    (message,) = set(on_ranks(ranks, _failure, run))
    assert not run.adapter.exists()
    return message


@pytest.mark.parametrize(
    "engine, ranks",
    [
        ("ddp", 1),
        ("ddp", 2),
        *(pytest.param(name, 2, marks=pytest.mark.slow) for name in ("zero3", "fsdp")),
    ],
)
def test_client_that_is_not_finite_fails_the_run_until_it_may_be_left_out(
    tmp_path, poisoned, without_it, capsys, engine, ranks
):
    run = new_run(tmp_path, poisoned, WITH_BAD, federated=ROUNDS)
    said = failure(run, engine, ranks)
    assert said.startswith(
        "Client 0a failed in round 1. The loss of step 2 is not finite, on the rows "
        "clients/local_training_0a.json:1."
    )
    assert KEY in said
    assert failure(run, engine, ranks) == said
    assert run.rounds.record(1) is None

    finished = written(run)
    new_run(tmp_path, poisoned, WITH_BAD, federated=ALLOWED)
    train(run, engine=engine, ranks=ranks)
    torch.testing.assert_close(adapter(run.adapter), adapter(without_it.adapter), atol=1e-5, rtol=0)
    assert finished.items() < written(run).items()
    assert column(run, "left_out") == [[], ["0a"], ["0a"]]
    assert (
        "warning: client 0a is left out of round 2: the loss of step 2" in capsys.readouterr().out
    )
    assert "local_training_0a.json:1" in client(run, 1, "0a").left_out
    assert not (run.rounds.clients(1) / "0a" / WEIGHTS).exists()


def test_other_ranks_save_and_stop_when_a_client_fails(tmp_path, poisoned):
    clients = {"long": tiny.rows(400), "bad": BAD}
    run = new_run(tmp_path, poisoned, clients, federated={"local_epochs": 10})
    assert "Client bad failed" in failure(run, ranks=2)
    (scratch,) = run.checkpoints.glob("round-1-*/long")
    assert 0 < len(column(type(run)(scratch), "loss")) == run.saved_step() < 1000


@pytest.mark.parametrize("until", ["rounds/1/clients/0a", "rounds/1/round.json"])
def test_client_that_was_left_out_fails_a_submission_without_the_key(tmp_path, poisoned, until):
    run = new_run(tmp_path, poisoned, WITH_BAD, federated=ALLOWED)
    stop(run, until)
    new_run(tmp_path, poisoned, WITH_BAD, federated=ROUNDS)
    said = failure(run)
    assert said.startswith("Client 0a failed in round 1. The loss of step 2")
    assert KEY in said


@pytest.mark.parametrize("engine", ["ddp", pytest.param("fsdp", marks=pytest.mark.slow)])
def test_weights_that_the_last_step_overflowed_fail_the_run(tmp_path, llama, engine):
    overflowing = {"learning_rate": 1e30, "weight_decay": 1e30}
    run = new_run(tmp_path, llama, {"1": CLIENTS["1"]}, train=overflowing)
    said = failure(run, engine, ranks=2)
    assert said.startswith("Client 1 failed in round 1. Its weights are not finite after step 1")
    assert KEY in said
    assert failure(run, engine, ranks=2) == said


def test_run_without_any_finite_client_fails_even_with_the_key(tmp_path, poisoned):
    run = new_run(tmp_path, poisoned, {"0": BAD}, federated=ALLOWED)
    assert "Every client was left out" in failure(run)
    assert run.rounds.record(2).weights == {}


def test_client_that_no_gradient_moved_is_named(tmp_path, llama, capsys):
    train(new_run(tmp_path, llama, train={"warmup_steps": 1}, federated={"rounds": 1}))
    said = [line for line in capsys.readouterr().out.splitlines() if "no gradient" in line]
    assert said == ["warning: no gradient moved client 1 in round 1"]
