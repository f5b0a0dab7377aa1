"""Server optimizers, a schedule over rounds, the baselines and results by client."""

import statistics

import peft
import pytest
import torch
from transformers import AutoTokenizer

from launcher.data.cache import Prepared
from launcher.federated.clients import clients
from tests import reference as plain
from tests.federated import reference
from tests.federated.runs import CLIENTS, HELD_OUT, assert_same, client, new_run, train
from tests.federated.stops import WEIGHTS, stop
from tests.training.runs import adapter, column

pytestmark = pytest.mark.ranks


def same(folder, tensors):
    torch.testing.assert_close(adapter(folder), tensors, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["fedavgm", "fedadam", "fedyogi"])
def test_a_server_optimizer_matches_the_reference_across_stops(tmp_path, llama, name):
    settings = {"rounds": 3, "aggregation": name, "server_betas": [0.8, 0.7], "schedule": "cosine"}
    run = new_run(tmp_path, llama, federated=settings, train={"min_learning_rate": 5e-4})
    stop(run, "rounds/1/round.json", "rounds/2/adapter")
    train(run)
    expected = reference.federate(llama, CLIENTS, HELD_OUT, run.config())
    for number, tensors in enumerate(expected.adapters):
        same(run.rounds.adapter(number), tensors)
    assert column(run, "eval_loss") == pytest.approx(expected.eval_losses, abs=1e-4)
    rates = list(dict.fromkeys(column(run, "learning_rate")))
    assert rates == pytest.approx([2e-3, 1.625e-3, 0.875e-3])


def test_a_damaged_server_state_is_computed_again(tmp_path, llama):
    settings = {"federated": {"rounds": 2, "aggregation": "fedadam"}}
    run, unbroken = (new_run(tmp_path / name, llama, **settings) for name in "ab")
    stop(run, "rounds/1/round.json")
    (run.rounds.adapter(1) / "optimizer.safetensors").unlink()
    train(run, unbroken)
    assert_same(run, unbroken, tolerance=0)


def test_clients_alone_go_on_from_their_own_adapters(tmp_path, llama):
    run = new_run(tmp_path, llama, federated={"aggregation": "local"})
    stop(run, "rounds/1/round.json")
    (run.rounds.clients(1) / "1" / WEIGHTS).write_text("damaged")
    train(run, ranks=2)
    losses = []
    for name, rows in CLIENTS.items():
        expected = reference.federate(llama, {name: rows}, HELD_OUT, run.config())
        same(run.rounds.clients(2) / name, expected.adapters[2])
        losses.append(expected.eval_losses)
    means = list(map(statistics.fmean, zip(*losses, strict=True)))
    assert column(run, "eval_loss") == pytest.approx(means, abs=1e-4)
    same(run.adapter, adapter(run.rounds.clients(2) / "0"))
    assert column(run, "bytes_sent") == []


def test_the_centralized_baseline_takes_the_clients_steps_on_all_rows(tmp_path, llama):
    even = {name: rows[:3] for name, rows in CLIENTS.items()}
    settings = {"federated": {"aggregation": "centralized"}, "train": {"batch_size": 3}}
    run = new_run(tmp_path, llama, even, **settings)
    train(run, ranks=2)
    pooled = {"all": [row for rows in even.values() for row in rows]}
    expected = reference.federate(llama, pooled, HELD_OUT, run.config())
    same(run.adapter, expected.adapters[2])
    assert client(run, 2, "all").steps == 3


@pytest.mark.parametrize("aggregation", ["ffa", "local"])
def test_every_client_is_scored_on_its_own_rows_drawn_or_not(tmp_path, llama, aggregation):
    settings = {"rounds": 3, "client_fraction": 0.7, "aggregation": aggregation}
    settings |= {"local_eval_size": 2, "local_keep_best": False, "score_clients_every": 2}
    run = new_run(tmp_path, llama, federated=settings)
    train(run, ranks=2)
    records = run.rounds.finished()
    assert [len(record.by_client) for record in records] == [3, 0, 3, 3]

    examples, losses = Prepared(run.plan().data.cache).train, {}
    for one in clients(run.config(), run.plan().data, examples):
        own = sorted([*one.train, *one.held_out])
        rows = [CLIENTS[one.name][own.index(index)] for index in one.held_out]
        folders = sorted(run.rounds.path.glob(f"*/clients/{one.name}"))
        folder = folders[-1] if aggregation == "local" else run.adapter
        model = peft.PeftModel.from_pretrained(plain.base(llama), folder)
        losses[one.name] = plain.loss(model, AutoTokenizer.from_pretrained(llama), rows)
    found = {name: own["eval_loss"] for name, own in records[3].by_client.items()}
    assert found == pytest.approx(losses, abs=1e-4)
    summary = {"mean": statistics.fmean, "worst": max, "std": statistics.pstdev}
    for name, of in summary.items():
        last = column(run, f"eval_client_{name}_loss")[-1]
        assert last == pytest.approx(of(losses.values()), abs=1e-4)
    if aggregation == "ffa":  # Two clients get B, and send it back.
        b = sum(one.nbytes for key, one in adapter(run.adapter).items() if "lora_B" in key)
        assert column(run, "bytes_sent") == [4 * b] * 3
