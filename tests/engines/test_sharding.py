"""Engines really shard, and whole tensors go in and come out whatever the shards."""

import weakref
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor

from launcher.config.engine_request import EngineRequest
from launcher.config.schema import TrainConfig
from launcher.engines.engine import MOMENTS, blocks
from launcher.engines.zero_settings import deepspeed_config
from launcher.models.tensors import trainable
from launcher.models.weights import Weights
from launcher.training.assembly import start_engine
from tests.engines.toy import TRAIN, WIDTH, Toy
from tests.ranks import on_ranks
from tests.training.runs import ENGINES


def first_state(name, part):
    """Every element has a value of its own, so a slice in the wrong place shows."""
    shape = Toy().get_parameter(name).shape
    offset = {"weight": -0.2, "exp_avg": 0.1, "exp_avg_sq": 1.0}[part]
    return torch.arange(shape.numel()).view(shape) / 100 + offset + len(name) / 100


def choices(step, rank):
    """Expert 2 is used in the first step only, and the ranks differ in the others."""
    return [2 - step, rank % 2] if step == 0 else [rank % 2]


def held(parameter):
    if isinstance(parameter, DTensor):
        return parameter.to_local().numel()
    return parameter.numel() + (parameter.ds_tensor.numel() if hasattr(parameter, "ds_id") else 0)


@dataclass
class Seen:
    held: int
    restored: dict
    trained: dict
    norms: list
    bad_norm: float


def exercise(world, engine_name):
    toy = Toy()
    engine = start_engine(toy, Weights(torch.float32), ENGINES[engine_name], TRAIN, WIDTH, world)
    names = list(trainable(toy))

    def state():
        parts = ("weight", *MOMENTS)
        return {(name, part): engine.read(name, part).clone() for name in names for part in parts}

    def step(experts, factor=1.0):
        for number, expert in enumerate(experts, 1):
            with engine.accumulating(number == len(experts)):
                engine.backward(engine.forward(expert) * factor, 8.0)
        return engine.step(0.01, 8.0)

    step([0])  # Restoring must also replace a state that exists.
    engine.restore(first_state, 5)
    restored = state()
    bad_norm = step([0], factor=torch.inf if world.rank == 1 else 1.0)
    norms = [step(choices(number, world.rank)) for number in range(2)]
    return Seen(sum(map(held, toy.parameters())), restored, state(), norms, bad_norm)


def by_plain_torch(ranks):
    toy = Toy()
    parameters = trainable(toy)
    optimizer = torch.optim.AdamW(parameters.values(), lr=0.01, weight_decay=0.1)
    for name, parameter in parameters.items():
        parameter.data = first_state(name, "weight")
        moments = {part: first_state(name, part) for part in MOMENTS}
        optimizer.state[parameter] = {"step": torch.tensor(5.0), **moments}
    norms = []
    for step in range(2):
        for parameter in parameters.values():
            parameter.grad = torch.zeros_like(parameter)
        sum(toy(expert) for rank in range(ranks) for expert in choices(step, rank)).backward()
        norms.append(nn.utils.get_total_norm([one.grad for one in parameters.values()]).item())
        optimizer.step()
    state = {(name, "weight"): one.data for name, one in parameters.items()}
    for name, one in parameters.items():
        state |= {(name, part): optimizer.state[one][part] for part in MOMENTS}
    return state, norms


@pytest.mark.ranks
@pytest.mark.parametrize("engine", [name for name in ENGINES if name != "fsdp-node"])
def test_each_rank_gets_its_slices_back_and_trains_as_plain_adamw(engine):
    """With experts that only some ranks use, and a step that overflows on one rank."""
    expected, norms = by_plain_torch(3)
    whole = sum(parameter.numel() for parameter in Toy().parameters())
    for seen in on_ranks(3, exercise, engine):
        assert all(torch.equal(value, first_state(*key)) for key, value in seen.restored.items())
        assert not torch.tensor(seen.bad_norm).isfinite()
        assert seen.norms == pytest.approx(norms, rel=1e-5)
        torch.testing.assert_close(seen.trained, expected, rtol=1e-4, atol=1e-6)
        if engine in ("fsdp", "fsdp-gathered", "fsdp-offload", "zero3", "zero3-offload"):
            assert seen.held < whole / 2
        elif engine == "ddp":
            assert seen.held == whole


def exercise_without_the_switch(world):
    from torch.distributed.fsdp import FSDPModule

    if hasattr(FSDPModule, "set_reduce_scatter_unused_params"):
        del FSDPModule.set_reduce_scatter_unused_params
    return exercise(world, "fsdp")


@pytest.mark.ranks
def test_fsdp_of_an_older_torch_exchanges_unused_gradients_too():
    expected, norms = by_plain_torch(3)
    for seen in on_ranks(3, exercise_without_the_switch):
        assert seen.norms == pytest.approx(norms, rel=1e-5)
        torch.testing.assert_close(seen.trained, expected, rtol=1e-4, atol=1e-6)


def weights_alive_after_forward(world, engine_name):
    toy, storages = Toy(), []
    request = ENGINES[engine_name].model_copy(deep=True)
    request.deepspeed.setdefault("zero_optimization", {})["stage3_max_reuse_distance"] = 0
    engine = start_engine(toy, Weights(torch.float32), request, TRAIN, WIDTH, world)
    for layer in blocks(toy):
        layer.frozen.register_forward_hook(
            lambda module, *_: storages.append(weakref.ref(module.weight.untyped_storage()))
        )
    loss = engine.forward(0)
    assert loss.requires_grad and len(storages) == 2
    return sum(storage().nbytes() for storage in storages if storage() is not None)


@pytest.mark.ranks
@pytest.mark.parametrize("engine", ["fsdp", "zero3"])
def test_the_backward_graph_keeps_no_gathered_weight(engine):
    assert on_ranks(2, weights_alive_after_forward, engine) == [0, 0]


def test_auto_values_of_a_deepspeed_file_are_resolved():
    tuning = {"reduce_bucket_size": "auto", "sub_group_size": "auto", "overlap_comm": True}
    request = EngineRequest(kind="deepspeed", zero_stage=2, deepspeed={"zero_optimization": tuning})
    settings = deepspeed_config(request, TrainConfig(max_grad_norm=0.5), hidden=10, gpus=False)
    expected = {"stage": 2, "reduce_bucket_size": 100, "overlap_comm": True}
    assert settings["zero_optimization"] == expected
    assert settings["gradient_clipping"] == 0.5
