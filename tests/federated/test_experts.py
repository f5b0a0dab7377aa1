"""Federations with adapters on fused experts are right, or refused."""

import peft
import pytest
from peft.tuners.lora import ParamWrapper

from launcher.errors import InputError
from tests.families import catalog
from tests.federated.runs import CLIENTS, new_run, train
from tests.matrix import slow_except

TWO = {"0": CLIENTS["0"], "2": CLIENTS["2"]}


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("name", "aggregation"),
    slow_except(
        [("gpt-oss", "ffa")],
        [(name, way) for name in ("Qwen3-MoE", "gpt-oss", "Llama 4") for way in ("ffa", "svd")],
    ),
)
def test_each_expert_changes_by_the_mean_of_the_clients_changes(name, aggregation, tmp_path):
    base = catalog.build(name, tmp_path / "base")
    adapter = {"experts": True, "r": 32}  # The model's width, so that the SVD cuts nothing off.
    federated = {"rounds": 1, "aggregation": aggregation}
    run = new_run(tmp_path, base, TWO, adapter=adapter, federated=federated)
    train(run)

    def changes(folder):
        model = peft.PeftModel.from_pretrained(catalog.released(base), folder)
        wrappers = (one for one in model.modules() if isinstance(one, ParamWrapper))
        return [wrapper.get_delta_weight("default").detach() for wrapper in wrappers]

    clients = (changes(run.rounds.clients(1) / client) for client in TWO)
    joined = changes(run.adapter)
    assert len(joined) == 4
    for found, first, second in zip(joined, *clients, strict=True):
        mean = 0.6 * first + 0.4 * second
        assert (found - mean).norm() < 1e-5 * mean.norm()


@pytest.mark.parametrize("adapter", [{"experts": True}, {"target_modules": "all-linear"}])
def test_clients_of_a_lower_rank_are_refused(adapter, tmp_path):
    base = catalog.build("Qwen3-MoE", tmp_path / "base")
    federated = {"aggregation": "svd", "client_ranks": {2: 2}}
    with pytest.raises(InputError, match="no fused experts"):
        new_run(tmp_path, base, TWO, adapter=adapter, federated=federated)
