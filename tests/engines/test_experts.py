"""Adapted experts train alike under every engine, and their gathered weights do not stay."""

import weakref

import peft
import pytest
import torch
from torch import nn

from launcher.engines.engine import blocks
from launcher.models.experts import fuse_experts
from launcher.models.tensors import trainable
from launcher.models.weights import Weights
from launcher.training.assembly import start_engine
from tests.engines.toy import TRAIN
from tests.families import catalog
from tests.families.experts import Unknown, adapt, base
from tests.matrix import slow_except
from tests.ranks import on_ranks
from tests.tasks import cases
from tests.training import runs

pytestmark = pytest.mark.ranks

STACKS = ["experts.gate_up_proj", "experts.down_proj"]
ADAPTER = {"r": 3, "lora_alpha": 8, "target_modules": ["q_proj"], "target_parameters": STACKS}
TARGETS = {"adapted": STACKS, "frozen": [], "unknown": ["experts.weight"]}


class Layer(nn.Module):
    def __init__(self, known):
        super().__init__()
        self.known, self.q_proj = known, nn.Linear(32, 32)
        self.experts = base("Qwen3-MoE").model.layers[0].mlp.experts if known else Unknown(32)

    def forward(self, hidden, expert):
        routing = torch.full((len(hidden), 1), expert), hidden[:, :1]
        return hidden + self.experts(self.q_proj(hidden), *(routing if self.known else (1,)))


class Mixture(nn.Module):
    """All tokens go to the expert that the caller names."""

    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(Layer(kind != "unknown") for _ in range(2))
        adapt(self, TARGETS[kind], target_modules=["q_proj"])

    def forward(self, expert):
        hidden = torch.arange(5 * 32.0).view(5, 32).sin()
        for layer in self.layers:
            hidden = layer(hidden, expert)
        return hidden.square().mean()


class TwoPasses(Mixture):
    """As when a model that cannot be padded takes a pair of answers."""

    def forward(self, expert):
        return super().forward(expert) + super().forward(expert + 2)


def one_step(world, engine_name, kind, build=Mixture):
    """The bytes of experts that are alive between the passes, and AdamW's first moments."""
    model, storages = build(kind), []

    def remember(layer, *_):
        stacks = (one for one in layer.parameters() if one.ndim == 3)
        storages.extend(weakref.ref(one.untyped_storage()) for one in stacks)

    for layer in blocks(model):
        fuse_experts(layer)
        layer.register_forward_hook(remember)
    engine = start_engine(
        model, Weights(torch.float32), runs.ENGINES[engine_name], TRAIN, 32, world
    )
    with engine.accumulating(True):
        loss = engine.forward(world.rank)
        alive = sum(storage().nbytes() for storage in storages if storage() is not None)
        engine.backward(loss, 1.0)
    assert len(storages) >= 2
    engine.step(0.01, 1.0)
    return alive, {name: engine.read(name, "exp_avg").clone() for name in trainable(model)}


@pytest.mark.parametrize(
    ("engine", "kind"),
    slow_except(
        [(engine, "adapted") for engine in ("ddp", "fsdp", "zero3")]
        + [("zero3", "frozen"), ("zero3", "unknown")],
        [(engine, kind) for engine in ("ddp", "fsdp", "zero2", "zero3") for kind in TARGETS],
    ),
)
def test_ranks_that_use_different_experts_keep_none_gathered(engine, kind):
    plain = Mixture(kind)
    (plain(0) + plain(1)).backward()
    expected = {name: 0.1 * one.grad for name, one in trainable(plain).items()}
    for alive, moments in on_ranks(2, one_step, engine, kind):
        torch.testing.assert_close(moments, expected, rtol=1e-4, atol=1e-7)
        assert (alive == 0) == (engine in ("fsdp", "zero3"))


def test_zero3_takes_two_passes_through_a_layer_before_one_backward():
    plain = TwoPasses("adapted")
    (plain(0) + plain(1)).backward()
    expected = {name: 0.1 * one.grad for name, one in trainable(plain).items()}
    for _, moments in on_ranks(2, one_step, "zero3", "adapted", TwoPasses):
        torch.testing.assert_close(moments, expected, rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize(
    ("name", "engine", "checkpointing"),
    slow_except(
        [("gpt-oss", "zero3", True), ("Qwen3-MoE", "fsdp", False)],
        [
            (name, engine, checkpointing)
            for name in ("Qwen3-MoE", "gpt-oss")
            for engine in ("ddp", "fsdp", "zero3")
            for checkpointing in (False, True)
        ],
    ),
)
def test_a_run_with_an_idle_rank_ends_like_plain_peft(
    name, engine, checkpointing, tmp_path, capsys
):
    folder = catalog.build(name, tmp_path / "base")
    run = runs.new_run(tmp_path, folder, adapter=ADAPTER, train={"steps": 4})
    assert runs.train(run, engine, 2, checkpointing=checkpointing)
    assert "each expert's own tokens" not in capsys.readouterr().out
    runs.assert_matches_reference(run, runs.by_reference(run, peft.LoraConfig(**ADAPTER)))


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["ddp", "fsdp", "zero3"])
def test_bfloat16_with_an_adapted_router_follows_float32(engine, tmp_path):
    options = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"}
    # With every expert chosen, rounding cannot send a token to another.
    folder = catalog.build("Qwen3-MoE", tmp_path / "base", num_experts_per_tok=4)
    run = runs.new_run(
        tmp_path, folder, adapter=options, model={"dtype": "bfloat16"}, train={"steps": 4}
    )
    assert runs.train(run, engine, 2)
    assert any(".gate.lora_A" in key for key in runs.adapter(run.adapter))
    expected = runs.by_reference(run, peft.LoraConfig(**options))
    runs.assert_follows_reference(run, expected, "bfloat16")


def test_an_expert_that_no_token_reaches_is_saved_unchanged(tmp_path):
    folder = catalog.build("gpt-oss", tmp_path / "base")
    model = catalog.released(folder)
    model.model.layers[0].mlp.router.bias.data[1] = -1e3
    model.save_pretrained(folder)
    run = runs.new_run(tmp_path, folder, adapter=ADAPTER, train={"steps": 3})
    assert runs.train(run, "zero3", 2)
    b = runs.adapter(run.adapter)["base_model.model.model.layers.0.mlp.experts.lora_B.weight"]
    assert b.view(-1, 4).any(0).tolist() == [True, False, True, True]


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["fsdp", "zero3"])
def test_dpo_compares_with_the_experts_of_the_base(engine, tmp_path):
    folder = catalog.build("Qwen3-MoE", tmp_path / "base")
    alone, shared = (
        cases.new_run(tmp_path / name, "dpo", folder, adapter=ADAPTER) for name in ("one", "two")
    )
    assert runs.train(alone) and runs.train(shared, engine, 2, checkpointing=True)
    losses = runs.column(alone, "loss")
    assert losses[0] == pytest.approx(0.693147, abs=1e-5) and losses[2] < losses[0] - 1e-3
    runs.assert_same_run(shared, alone)
