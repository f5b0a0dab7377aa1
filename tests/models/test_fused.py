"""Modules with their own backward pass give the values of PEFT and transformers, and keep less."""

import copy
from unittest.mock import patch

import peft
import pytest
import torch
from peft.tuners import lora
from torch import nn
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from launcher.config.schema import TrainConfig
from launcher.engines.engine import blocks
from launcher.models import dropout
from launcher.models.kernels import compiler
from launcher.models.kernels.lora import _Lora
from launcher.models.kernels.mlp import _GatedLora, is_fused_mlp
from launcher.models.kernels.table import fuse
from launcher.models.precision import autocast
from launcher.models.tensors import trainable
from launcher.models.weights import Weights
from launcher.training.assembly import start_engine
from tests import reference, tiny
from tests.ranks import on_ranks
from tests.training.runs import ENGINES

IDS = torch.arange(3, 43).view(2, 20)


def adapted(folder, architecture="llama", settings=None, **options):
    base = reference.base(tiny.model(folder, architecture, **settings or {}))
    for parameter in base.parameters():
        if parameter.ndim == 1:  # Norms start as ones and biases as zeros, which would hide much.
            parameter.data += torch.randn_like(parameter) / 4
    options = {"r": 4, "lora_alpha": 12, "target_modules": "all-linear"} | options
    plain = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False, **options))
    dropout.install(plain)
    return plain.train()


def fused(plain):
    model = copy.deepcopy(plain)
    for layer in blocks(model):
        fuse(layer)
    return model


def loss_and_gradients(model, dtype=torch.float32):
    torch.manual_seed(0)
    with autocast(IDS.device, dtype):
        loss = model(input_ids=IDS, labels=IDS).loss
    trained = [one for one in model.parameters() if one.requires_grad]
    return loss, torch.cat([one.flatten() for one in torch.autograd.grad(loss, trained)])


@pytest.mark.parametrize(
    ("architecture", "settings", "options", "fused_mlp"),
    [
        ("llama", {"mlp_bias": True, "attention_bias": True}, {}, True),
        ("qwen3", {}, {"use_rslora": True, "rank_pattern": {"down_proj": 1}}, True),
        ("gemma2", {}, {}, True),  # Another activation, and a norm of its own.
        ("phi3", {}, {}, True),  # One projection gives the gate and `up`.
        ("llama", {}, {"target_modules": ["down_proj"]}, True),
        ("llama", {}, {"modules_to_save": ["input_layernorm"]}, True),
        ("llama", {"mlp_bias": True}, {"bias": "all"}, False),
        ("llama", {"mlp_bias": True, "attention_bias": True}, {"lora_bias": True}, False),
        ("llama", {}, {"lora_dropout": 0.3}, True),
        ("phi3", {}, {"lora_dropout": 0.3}, True),
        ("llama", {"hidden_act": "relu2"}, {"lora_dropout": 0.3}, True),  # It is not compiled.
        ("llama", {"hidden_act": "gelu"}, {"alpha_pattern": {"up_proj": 1, "k_proj": 2}}, True),
        ("llama", {}, {"rank_pattern": {"up_proj": 2}, "alpha_pattern": {"up_proj": 6}}, True),
        ("phi3", {}, {"target_modules": ["qkv_proj"]}, False),
        ("llama", {}, {"use_dora": True}, False),
    ],
)
def test_loss_and_gradients_are_the_libraries(architecture, settings, options, fused_mlp, tmp_path):
    plain = adapted(tmp_path, architecture, settings, **options)
    assert any(map(is_fused_mlp, plain.modules())) == fused_mlp
    found = loss_and_gradients(fused(plain))
    for ours, exact in zip(found, loss_and_gradients(plain.double()), strict=True):
        assert (ours - exact).norm() <= 1e-5 * exact.norm()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "targets"), [("phi3", ["down_proj"]), ("gemma2", ["q_proj"])]
)
def test_compiled_gates_give_the_libraries_gradients(architecture, targets, tmp_path, request):
    plain = adapted(tmp_path, architecture, target_modules=targets)
    model = copy.deepcopy(plain)
    assert [len(fuse(layer, ["mlp"])) for layer in blocks(model)] == [1, 1]
    request.addfinalizer(lambda: compiler.turn(False))
    compiler.turn(True, compiler.Observer(failed=pytest.fail))
    found, expected = (loss_and_gradients(one)[1] for one in (model, plain))
    assert (found - expected).norm() <= 1e-5 * expected.norm()


@pytest.mark.parametrize("kept_in_float32", [(), ("down_proj", "q_proj", "norm")])
def test_half_precision_is_no_further_from_float32_than_the_libraries(kept_in_float32, tmp_path):
    plain = adapted(tmp_path)
    _, exact = loss_and_gradients(plain)
    for name, parameter in plain.named_parameters():
        if not parameter.requires_grad and not any(part in name for part in kept_in_float32):
            parameter.data = parameter.data.bfloat16()
    ours, theirs = (
        (loss_and_gradients(model, torch.bfloat16)[1] - exact).norm()
        for model in (fused(plain), plain)
    )
    assert ours < 1.25 * theirs


@pytest.mark.parametrize("p", [0.0, 0.1])
def test_an_mlp_keeps_two_wide_tensors_and_not_four(p, tmp_path):
    def wide_tensors(model):
        kept, width = {}, model.config.intermediate_size

        def keep(tensor):
            if tensor.numel() == IDS.numel() * width:
                kept[tensor.data_ptr()] = tensor
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            model(input_ids=IDS)
        return len(kept) / model.config.num_hidden_layers

    plain = adapted(tmp_path, lora_dropout=p)
    assert (wide_tensors(fused(plain)), wide_tensors(plain)) == (2, 4)


@pytest.mark.parametrize(
    ("options", "together"),
    [
        ({}, [3, 1, 2]),
        ({"lora_dropout": 0.1}, [3, 1, 2]),
        ({"target_modules": ["q_proj", "v_proj"]}, [2]),
        ({"alpha_pattern": {"k_proj": 1, "up_proj": 1}}, [1] * 6),
    ],
)
def test_linears_with_one_input_and_one_scale_are_computed_together(options, together, tmp_path):
    model = fused(adapted(tmp_path, **options))
    with patch.object(_Lora, "apply", wraps=_Lora.apply) as apply:
        model(IDS)
    assert [len(call.args[0].ranks) for call in apply.call_args_list] == together * 2


def test_a_projection_that_is_given_another_input_does_not_take_the_shared_output(tmp_path):
    plain = adapted(tmp_path)
    models = fused(plain), plain
    for model in models:
        blocks(model)[0].self_attn.k_proj.register_forward_pre_hook(lambda _, args: 2 * args[0])
    found, expected = (loss_and_gradients(model)[1] for model in models)
    assert (found - expected).norm() <= 1e-5 * expected.norm()


def with_more_adapters(folder):
    model = adapted(folder)
    for name, options in {
        "other": {"target_modules": ["q_proj", "up_proj"]},
        "dora": {"target_modules": ["q_proj", "down_proj"], "use_dora": True},
    }.items():
        model.add_adapter(name, peft.LoraConfig(r=2, init_lora_weights=False, **options))
    return model.eval()


def disabled(model):
    with model.disable_adapter():
        return model(IDS)


def enabled_again(model):
    disabled(model)
    return model(IDS)


def merged(model):
    model.merge_adapter()
    return model(IDS)


def merged_and_disabled(model):
    model.merge_adapter()
    return disabled(model)


def switched_to(names):
    def use(model):
        model.base_model.set_adapter(names)
        return model(IDS)

    return use


def mixed(model):
    return model(IDS, adapter_names=["__base__", "other"])


def hooked(model):
    mlp = blocks(model)[0].mlp
    for module in (mlp.down_proj, mlp.up_proj.lora_A["default"]):
        module.register_forward_hook(lambda module, inputs, outputs: 2 * outputs)
    return model(IDS)


@pytest.mark.parametrize(
    "use",
    [
        disabled,
        enabled_again,
        merged,
        merged_and_disabled,
        mixed,
        hooked,
        pytest.param(switched_to("other"), id="another adapter"),
        pytest.param(switched_to("dora"), id="a DoRA"),
        pytest.param(switched_to(["default", "other"]), id="two adapters"),
    ],
)
def test_pefts_switches_work_on_fused_modules(use, tmp_path):
    plain = with_more_adapters(tmp_path)
    found, expected = use(fused(plain)).logits, use(plain).logits
    assert (found - expected).norm() <= 1e-5 * expected.norm()


def test_weights_that_are_unfrozen_later_get_their_gradients(tmp_path):
    plain = adapted(tmp_path)
    found, expected = (loss_and_gradients(m.requires_grad_())[1] for m in (fused(plain), plain))
    assert (found - expected).norm() <= 1e-5 * expected.norm()


class NearTheBase(nn.Module):
    """A loss with a reference model, which is the base under `disable_adapter()`."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, base=None, logits=False):
        if logits:
            return self.model(ids).logits
        if base is None:
            with torch.no_grad(), self.model.disable_adapter():
                base = self.model(ids).logits
        return (self.model(ids).logits - base).square().mean()


def losses_near_the_base(world, folder, engine_name):
    """The reference is computed inside the engine's forward, and then by a call of its own."""
    module = NearTheBase(fused(torch.load(folder / "adapted.pt", weights_only=False)))
    train = TrainConfig(weight_decay=0, max_grad_norm=0)
    engine = start_engine(module, Weights(torch.float32), ENGINES[engine_name], train, 32, world)
    losses = []
    with patch.object(_GatedLora, "apply", wraps=_GatedLora.apply) as apply:
        for _ in range(3):
            for last in (False, True):
                base = None
                if last:
                    with torch.no_grad(), module.model.disable_adapter():
                        base = engine.forward(IDS[world.rank, None], logits=True)
                with engine.accumulating(last):
                    loss = engine.forward(IDS[world.rank, None], base)
                    engine.backward(loss, 1.0)
            losses += [loss.item(), engine.step(1e-2, 1.0)]
    return losses, apply.call_count


@pytest.mark.ranks
@pytest.mark.parametrize("engine", ["ddp", "fsdp", "zero3"])
def test_a_disabled_adapter_is_a_reference_model_on_two_ranks(engine, tmp_path):
    plain = NearTheBase(adapted(tmp_path))
    torch.save(plain.model, tmp_path / "adapted.pt")
    parameters = list(trainable(plain).values())
    optimizer, expected = torch.optim.AdamW(parameters, lr=1e-2, weight_decay=0), []
    for _ in range(3):
        first, second = plain(IDS[:1]), plain(IDS[1:])
        (2 * (first + second)).backward()
        expected += [first.item(), nn.utils.get_total_norm([p.grad for p in parameters]).item()]
        optimizer.step()
        optimizer.zero_grad()
    (losses, fused_calls), _ = on_ranks(2, losses_near_the_base, tmp_path, engine)
    assert losses == pytest.approx(expected, rel=1e-4)
    assert fused_calls == 3 * 2 * 2  # Each step, micro-batch and layer, but not the reference.


def is_fused(module):
    fuse(module)
    return "forward" in vars(module)


def mlp(kind=LlamaMLP, **settings):
    module = kind(LlamaConfig(**{"hidden_size": 32, "intermediate_size": 56} | settings))
    config = peft.LoraConfig(target_modules=["gate_proj", "up_proj", "down_proj"])
    return peft.inject_adapter_in_model(config, module)


def gated(self, x):
    return self.act_fn(self.gate_proj(x)) * self.up_proj(x)


OTHER_MLPS = {
    "scaled": lambda self, x: self.down_proj(gated(self, x)) * 1.001,
    "swapped": lambda self, x: self.down_proj(self.act_fn(self.up_proj(x)) * self.gate_proj(x)),
    "clamped": lambda self, x: self.down_proj(gated(self, x).clamp(max=1000)),
    "dropout": lambda self, x: self.down_proj(
        nn.functional.dropout(gated(self, x), 0.01, self.training)
    ),
    "another gradient": lambda self, x: self.down_proj(
        self.act_fn(self.gate_proj(x)).detach() * self.up_proj(x)
    ),
    "two results": lambda self, x: (self.down_proj(gated(self, x)), None),
}


@pytest.mark.parametrize("change", OTHER_MLPS)
def test_an_mlp_is_not_fused_once_its_forward_has_changed(change, monkeypatch):
    assert is_fused(mlp())
    monkeypatch.setattr(LlamaMLP, "forward", OTHER_MLPS[change])
    assert not is_fused_mlp(mlp())
    assert not is_fused(mlp())


class Optional(LlamaMLP):
    """Llama's in other words, unless it is given a limit or a norm."""

    limit = None

    def forward(self, hidden):
        inner = gated(self, hidden)
        inner = inner if self.limit is None else inner.clamp(max=self.limit)
        return self.down_proj(self.norm(inner) if hasattr(self, "norm") else inner)


def test_each_mlp_is_verified_with_its_own_settings():
    plain, limited, normed = (mlp(Optional) for _ in range(3))
    limited.limit, normed.norm = 7.0, nn.LayerNorm(56)
    assert [is_fused(one) for one in (plain, limited, normed)] == [True, False, False]


def test_layers_that_are_alike_share_one_trial():
    assert is_fused_mlp(mlp())
    with patch("launcher.models.kernels.mlp.agree", return_value=False) as agree:
        kind = type("Untried", (LlamaMLP,), {})
        assert not any(is_fused_mlp(mlp(kind)) for _ in range(3))
    assert [type(call.args[1]) for call in agree.call_args_list].count(kind) == 1


def test_a_forward_that_was_put_on_the_instance_stays():
    module = mlp()
    module.forward = own = lambda x: x
    fuse(module)
    assert module.forward is own


def test_a_lora_is_not_fused_once_pefts_forward_has_changed(monkeypatch):
    assert is_fused(mlp().down_proj)
    forward = lora.Linear.forward
    monkeypatch.setattr(lora.Linear, "forward", lambda self, x: 2 * forward(self, x))
    assert not is_fused(mlp().down_proj)
    assert not is_fused_mlp(mlp())


@pytest.mark.parametrize("activation", ["silu", "gelu_pytorch_tanh", "relu2", "prelu"])
def test_admission_needs_no_weights_and_draws_no_random_numbers(activation):
    with torch.device("meta"):
        huge = mlp(hidden_size=2**20, intermediate_size=2**22, hidden_act=activation)
        norm = LlamaRMSNorm(32).requires_grad_(False)
        norm.variance_epsilon = 1e-7 * len(activation)  # No earlier verdict applies.
        before = torch.get_rng_state()
        with torch.inference_mode(), autocast(IDS.device, torch.bfloat16):
            assert is_fused_mlp(huge) and is_fused(huge) and is_fused(norm)
    assert torch.get_rng_state().equal(before)
