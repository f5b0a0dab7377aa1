"""What a federation computes, against plain PEFT and across engines."""

import peft
import pytest
import torch

from tests import reference as plain
from tests import tiny
from tests.federated import reference
from tests.federated.runs import CLIENTS, HELD_OUT, assert_same, client, new_run, train
from tests.tasks import cases as tasks
from tests.training.runs import ENGINES, adapter, column, metrics

pytestmark = pytest.mark.ranks

CASES = {
    "fedavg": {"fedit_layout": True},
    "ffa": {"aggregation": "ffa"},
    "svd": {"aggregation": "svd"},
    "fedprox": {"proximal_mu": 20, "local_epochs": 2},
    "ranks": {"aggregation": "svd", "client_ranks": {1: 2, 2: 3}},
}


def runs_of(folder, base, cases):
    return {name: new_run(folder / name, base, federated=CASES[name]) for name in cases}


@pytest.fixture(scope="module")
def alone(tmp_path_factory, llama):
    runs = runs_of(tmp_path_factory.mktemp("alone"), llama, CASES)
    train(*runs.values())
    return runs


@pytest.mark.parametrize("case", CASES)
def test_two_rounds_of_three_unequal_clients_match_plain_peft(alone, llama, case):
    run = alone[case]
    expected = reference.federate(llama, CLIENTS, HELD_OUT, run.config())

    def same(folder, tensors):
        torch.testing.assert_close(adapter(folder), tensors, atol=1e-4, rtol=0)

    same(run.adapter, expected.adapters[2])
    for number, tensors in enumerate(expected.adapters):
        same(run.rounds.adapter(number), tensors)
    for number, own in enumerate(expected.clients, 1):
        for name, tensors in own.items():
            same(run.rounds.clients(number) / name, tensors)
            assert client(run, number, name).examples == len(CLIENTS[name])
    assert column(run, "loss") == pytest.approx(expected.losses, abs=1e-4)
    assert column(run, "eval_loss") == pytest.approx(expected.eval_losses, abs=1e-4)
    assert column(run, "aggregation_error") == pytest.approx(expected.errors, abs=1e-4)
    assert (max(column(run, "aggregation_error")) < 1e-6) == (case == "ffa")
    steps = [line["step"] for line in metrics(run) if "loss" in line]
    assert steps == list(range(1, len(expected.losses) + 1))


@pytest.mark.parametrize(
    "engine, ranks, cases",
    [
        ("ddp", 2, ["svd"]),
        ("zero3", 2, ["fedprox"]),
        pytest.param("fsdp", 3, ["fedprox"], marks=pytest.mark.slow),
        *(pytest.param(name, 2, CASES, marks=pytest.mark.slow) for name in ENGINES),
    ],
)
def test_parallel_and_sharded_clients_end_as_one_process(
    alone, tmp_path, llama, engine, ranks, cases
):
    runs = runs_of(tmp_path, llama, cases)
    train(*runs.values(), engine=engine, ranks=ranks)
    for name, run in runs.items():
        assert_same(run, alone[name])


def test_one_client_and_one_round_is_ordinary_training(tmp_path, llama):
    only, shuffled = {"0": CLIENTS["0"]}, {"shuffle": True}
    federated = {"rounds": 1, "local_epochs": 2}
    run = new_run(tmp_path / "one", llama, only, data=shuffled, federated=federated)
    ordinary = new_run(tmp_path, llama, only, data=shuffled, train={"epochs": 2}, federated=None)
    train(run, ordinary)
    torch.testing.assert_close(adapter(run.adapter), adapter(ordinary.adapter), atol=0, rtol=0)
    assert column(run, "loss") == column(ordinary, "loss")


def test_client_of_a_lower_rank_loads_in_peft_at_the_global_scale(alone, llama):
    folder = alone["ranks"].rounds.clients(2) / "1"
    model = peft.PeftModel.from_pretrained(plain.base(llama), folder)
    layer = model.get_base_model().model.layers[0].mlp.up_proj
    assert (layer.r["default"], layer.scaling["default"]) == (2, 3)


def test_fedit_layout_holds_the_same_adapters_with_rounds_from_0(alone):
    run = alone["fedavg"]
    for number in (1, 2):
        folder = run.fedit / str(number - 1)
        files = {"adapter_model.bin": run.rounds.adapter(number)} | {
            f"local_output_{name}/pytorch_model.bin": run.rounds.clients(number) / name
            for name in CLIENTS
        }
        for name, ours in files.items():
            torch.testing.assert_close(torch.load(folder / name), adapter(ours), atol=0, rtol=0)
    assert peft.PeftConfig.from_pretrained(run.fedit).r == 4
    assert not alone["svd"].fedit.exists()


def test_client_returns_its_best_adapter_and_counts_only_rows_that_it_trains_on(tmp_path, llama):
    from transformers import AutoTokenizer

    federated = {"rounds": 1, "local_epochs": 8, "local_eval_size": 2}
    overfitting = {"learning_rate": 5e-2, "schedule": "constant"}
    run = new_run(tmp_path, llama, federated=federated, train=overfitting)
    train(run, ranks=2)
    assert run.rounds.record(1).weights == pytest.approx({"0": 7 / 12, "1": 1 / 12, "2": 4 / 12})
    record, folder = client(run, 1, "1"), run.rounds.clients(1) / "1"
    own = {line["step"]: line["eval_loss"] for line in metrics(type(run)(folder))[2::2]}
    assert record.result_step == min(own, key=own.get) < record.steps == 8
    model = peft.PeftModel.from_pretrained(plain.base(llama), folder)
    tokenizer, rows = AutoTokenizer.from_pretrained(llama), CLIENTS["1"]
    pairs = [plain.loss(model, tokenizer, rows[:i] + rows[i + 1 :]) for i in range(3)]
    assert pytest.approx(record.eval_loss, abs=1e-4) in pairs
    assert len(column(run, "eval_loss")) == 2


def test_rotations_and_whole_layers_are_averaged_by_size(tmp_path, llama):
    adapters = {
        "oft": {"type": "oft", "oft_block_size": 4},
        "dora": {"use_dora": True, "modules_to_save": ["norm"]},
    }
    runs = [new_run(tmp_path / name, llama, adapter=one) for name, one in adapters.items()]
    train(*runs)
    for run in runs:
        own = {name: adapter(run.rounds.clients(2) / name) for name in CLIENTS}
        mean = {
            key: sum(len(CLIENTS[name]) / 18 * own[name][key] for name in own) for key in own["0"]
        }
        torch.testing.assert_close(adapter(run.adapter), mean)
    assert [len(column(run, "aggregation_error")) for run in runs] == [0, 2]


@pytest.mark.parametrize(
    "engine",
    [
        "ddp",
        pytest.param("zero3", marks=pytest.mark.slow),
        pytest.param("fsdp", marks=pytest.mark.slow),
    ],
)
def test_ffa_keeps_its_random_factor_unrounded_on_a_half_base(tmp_path, llama, engine):
    targets = {"target_modules": ["embed_tokens", "q_proj"]}
    run = new_run(
        tmp_path, llama, model={"dtype": "bfloat16"}, adapter=targets, federated=CASES["ffa"]
    )
    train(run, engine=engine, ranks=1 if engine == "ddp" else 2)
    first, last = adapter(run.rounds.adapter(0)), adapter(run.adapter)
    for key in first:
        frozen = key.endswith(("lora_A.weight", "lora_embedding_B"))
        assert torch.equal(first[key], last[key]) == frozen
        assert not torch.equal(last[key], last[key].bfloat16().float())
    assert max(column(run, "aggregation_error")) < 1e-6


@pytest.mark.slow
def test_svd_of_fused_experts_is_their_mean_change(tmp_path):
    base = tiny.model(tmp_path / "base", "qwen3_moe")
    experts = {"r": 16, "target_parameters": ["mlp.experts.down_proj"]}
    federated = {"rounds": 1, "aggregation": "svd"}
    clients = {"0": CLIENTS["0"], "2": CLIENTS["2"]}
    run = new_run(tmp_path, base, clients, adapter=experts, federated=federated)
    train(run)

    def change(folder):
        model = peft.PeftModel.from_pretrained(plain.base(base), folder)
        return model.get_base_model().model.layers[1].mlp.experts.get_delta_weight("default")

    mean = 0.6 * change(run.rounds.clients(1) / "0") + 0.4 * change(run.rounds.clients(1) / "2")
    assert (change(run.adapter) - mean).norm() < 1e-5 * mean.norm()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dpo", "embedding", "reranker"])
def test_other_tasks_end_alike_with_parallel_and_sharded_clients(tmp_path, kind):
    architecture, task = tasks.KINDS[kind]
    base = tasks.base(tmp_path / "base", architecture)
    rows = tasks.preferences if kind == "dpo" else tasks.queries
    clients = {str(number): rows(count, number) for number, count in enumerate((7, 3, 5))}
    held_out = {"eval": str(tiny.write_jsonl(tmp_path / "eval.jsonl", rows(4, 9)))}
    runs = {}
    for engine, ranks in (("ddp", 1), ("ddp", 2), ("zero3", 2)):
        folder, rate = tmp_path / f"{engine}{ranks}", {"learning_rate": 5e-4}
        runs[engine, ranks] = new_run(folder, base, clients, task=task, data=held_out, train=rate)
        train(runs[engine, ranks], engine=engine, ranks=ranks)
    assert_same(runs["ddp", 2], runs["ddp", 1])
    assert_same(runs["zero3", 2], runs["ddp", 1], tolerance=1e-4)
