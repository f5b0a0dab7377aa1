"""Fused experts give PEFT's values, and keep no copy of their weights."""

import copy
from contextlib import contextmanager

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from launcher.engines.engine import blocks
from launcher.models import grouped
from launcher.models.experts import expert_warnings, fuse_experts, is_fused_experts
from launcher.models.precision import autocast
from tests import tiny
from tests.families.experts import KINDS, MIXTURES, Unknown, adapt, base
from tests.matrix import slow_except

IDS = torch.randint(3, tiny.VOCABULARY, (2, 19), generator=torch.Generator().manual_seed(0))
CPU = torch.device("cpu")


def fused(model):
    model = copy.deepcopy(model)
    for layer in blocks(model):
        fuse_experts(layer)
    return model


def results(model, dtype=torch.float32, ids=IDS):
    model.zero_grad()
    with autocast(CPU, dtype):
        logits = model(input_ids=ids, use_cache=False).logits.float()
    logits.log_softmax(-1).gather(-1, ids.roll(1, 1)[..., None]).mean().backward()
    grads = {name: one.grad for name, one in model.named_parameters() if one.requires_grad}
    return {"logits": logits.detach()} | grads


def distance(found, expected):
    return float((found - expected).norm() / expected.norm())


def assert_same(found, expected):
    assert found.keys() == expected.keys() and len(found) > 1
    for key in found:
        assert distance(found[key], expected[key]) < 2e-5, key


def experts_of(model):
    return next(one for one in model.modules() if is_fused_experts(one))


def routing(tokens, width=32, experts=4):
    torch.manual_seed(1)
    choices = torch.rand(tokens, experts).argsort()[:, :2]
    weights = torch.rand(tokens, 2, requires_grad=True)
    return torch.randn(tokens, width, requires_grad=True), choices, weights


@contextmanager
def kept():
    """The bytes of each storage that autograd saves, apart from the parameters themselves."""
    sizes = {}

    def pack(tensor):
        if not isinstance(tensor, nn.Parameter):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        yield sizes


class Operations(TorchDispatchMode):
    """Their names, and the largest tensor that one of them made."""

    def __init__(self):
        super().__init__()
        self.names, self.largest = set(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.names.add(function.overloadpacket.__name__)
        if not function.is_view:
            made = [one.nbytes for one in tree_leaves(result) if isinstance(one, torch.Tensor)]
            self.largest = max([self.largest, *made])
        return result


@pytest.mark.parametrize("name", slow_except([(one,) for one in KINDS], [(m,) for m in MIXTURES]))
def test_every_mixture_gives_pefts_values(name):
    plain = adapt(base(name)).train()
    ours, expected = fused(plain), results(plain)
    assert expert_warnings(ours) == []
    assert_same(results(ours), expected)
    with torch.no_grad(), ours.disable_adapter(), plain.disable_adapter():
        without = ours(input_ids=IDS).logits
        assert distance(without, plain(input_ids=IDS).logits) < 2e-5
    assert distance(without, expected["logits"]) > 1e-3
    ours.get_base_model().activation_checkpointing_enable()
    assert_same(results(ours), expected)


@pytest.mark.parametrize("name", slow_except([(one,) for one in KINDS], [(m,) for m in MIXTURES]))
def test_bfloat16_is_as_near_to_float32_as_pefts_is(name):
    """On one layer's experts, because rounding sends a model's tokens to other experts."""
    exact = experts_of(adapt(base(name)))
    plain = copy.deepcopy(exact)
    for parameter in plain.parameters():
        if not parameter.requires_grad:
            parameter.data = parameter.data.bfloat16()
    ours = copy.deepcopy(plain)
    fuse_experts(ours)

    def run(module, dtype):
        tokens, choices, weights = routing(64)
        others = () if name == "Llama 4" else (choices, weights)
        with autocast(CPU, dtype):
            outputs = module(tokens.to(dtype), *others)
        assert outputs.dtype == dtype
        trained = [one for one in module.parameters() if one.requires_grad]
        leaves = [tokens, *others[1:], *trained]
        return [outputs.detach(), *torch.autograd.grad(outputs.float().square().sum(), leaves)]

    runs = run(exact, torch.float32), run(plain, torch.bfloat16), run(ours, torch.bfloat16)
    for truth, theirs, found in zip(*runs, strict=True):
        assert found.dtype == theirs.dtype
        assert distance(found, truth) < 2 * distance(theirs, truth)


@pytest.mark.parametrize(
    ("name", "targets", "options"),
    [
        ("Qwen3-MoE", [], {"target_modules": "all-linear"}),  # With the router.
        ("Qwen3-MoE", ["experts.down_proj"], {"r": 8, "use_rslora": True}),
        ("gpt-oss", ["experts.gate_up_proj", "router.weight"], {"bias": "all"}),
        ("gpt-oss", [], {"target_modules": ["q_proj"]}),
    ],
)
def test_other_targets_give_pefts_values(name, targets, options):
    plain = adapt(base(name), targets, **options)
    ours = fused(plain)
    assert "forward" in vars(experts_of(ours))
    assert_same(results(ours), results(plain))


@pytest.mark.parametrize("model_type", ["ergo", "muse_spark"])
def test_a_norm_after_each_expert_gives_pefts_values(model_type):
    sizes = {"hidden_size": 32, "moe_intermediate_size": 24, "num_experts": 4}
    config = transformers.AutoConfig.for_model(model_type).get_text_config()
    config.update(sizes | {"moe_hidden_size": 32, "num_local_experts": 4, "num_attention_heads": 4})
    with torch.device("meta"):
        layers = transformers.AutoModel.from_config(config).modules()
    experts = next(one for one in layers if getattr(one, "has_post_expert_norm", False))
    for parameter in experts.to_empty(device="cpu").parameters():
        parameter.data.normal_(0, 0.3)
    stacks = [name for name, one in experts.named_parameters() if one.ndim == 3]
    plain = adapt(nn.ModuleDict({"experts": experts}), stacks).experts
    ours = copy.deepcopy(plain)
    fuse_experts(ours)
    assert is_fused_experts(ours)

    def run(module):
        tokens, choices, weights = routing(9)
        outputs = module(tokens, choices, weights)
        leaves = [tokens, weights, *(one for one in module.parameters() if one.requires_grad)]
        return dict(enumerate([outputs.detach(), *torch.autograd.grad(outputs.sum(), leaves)]))

    assert_same(run(ours), run(plain))


@pytest.mark.parametrize("name", slow_except([("gpt-oss",)], [(one,) for one in MIXTURES]))
def test_the_factors_lie_where_the_manual_says_that_vllm_reads_them(name):
    outer = experts_of(adapt(base(name)))
    inner = outer.base_layer
    usual = inner.parameter_name == "gate_up_proj"
    usual &= inner.lora_A["default"].in_features == outer.lora_B["default"].out_features == 32
    assert usual == (name not in ("Llama 4", "Nemotron 3"))


def test_a_frozen_factor_gets_no_gradient():
    plain = adapt(base("Qwen3-MoE"))
    for name, parameter in plain.named_parameters():
        parameter.requires_grad_("lora_B" in name)
    assert_same(results(fused(plain)), results(plain))


def test_a_gpu_run_hears_that_its_torch_cannot_group_experts(monkeypatch):
    from launcher.models import experts

    monkeypatch.setattr(experts, "has_grouped_mm", lambda: False)
    mixture, gpu = fused(adapt(base("Qwen3-MoE"))), torch.device("cuda")
    assert "2.10 or newer" in experts.grouping_warnings(mixture, gpu)[0]
    assert not experts.grouping_warnings(mixture, torch.device("cpu"))
    assert not experts.grouping_warnings(fused(base("Ministral 8B")), gpu)


def test_widths_that_grouped_mm_refuses_are_computed_expert_by_expert():
    model = base("Qwen3-MoE", moe_intermediate_size=7)
    model.set_experts_implementation("eager")
    plain = adapt(model)
    ours = fused(plain)
    with Operations() as operations:
        found = results(ours)
    assert "baddbmm" not in operations.names  # That would be PEFT's sum.
    assert_same(found, results(plain))


@pytest.mark.parametrize("has_grouped_mm", sorted({grouped.has_grouped_mm(), False}))
def test_an_expert_without_a_token_has_a_gradient_of_zero(has_grouped_mm, monkeypatch):
    monkeypatch.setattr(grouped, "_has_grouped_mm", lambda *_: has_grouped_mm)
    experts = experts_of(fused(adapt(base("Qwen3-MoE"))))
    tokens, _, weights = routing(1)
    experts(tokens, torch.tensor([[2, 1]]), weights).sum().backward()
    a, b = (factor["default"].weight.grad for factor in (experts.lora_A, experts.lora_B))
    reached = [False, True, True, False]
    assert a.view(4, -1).any(1).tolist() == b.view(-1, 4).any(0).tolist() == reached


@pytest.mark.parametrize("name", ["Qwen3-MoE", "gpt-oss", "Llama 4"])
def test_nothing_of_the_experts_size_is_kept_or_made(name):
    wide = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128}
    plain = experts_of(adapt(base(name, **wide)))
    ours = copy.deepcopy(plain)
    fuse_experts(ours)
    smaller = plain.get_base_layer().down_proj.nbytes

    def counts(module):
        arguments = routing(8, 128)[: 1 if name == "Llama 4" else 3]
        with Operations() as operations:
            with kept() as sizes:
                outputs = module(*arguments)
            outputs.sum().backward()
        return sum(sizes.values()), operations

    saved, operations = counts(plain)
    assert saved > 3 * smaller and operations.largest == 2 * smaller
    saved, operations = counts(ours)
    assert saved < smaller / 8 and operations.largest < smaller / 8
    assert not operations.names & {"_local_scalar_dense", "nonzero"}


def test_a_token_keeps_its_input_and_each_experts_first_projection():
    experts = experts_of(fused(adapt(base("Qwen3-MoE"), r=4)))
    with kept() as sizes:
        outputs = experts(*routing(100))
    floats, indices = 32 + 2 * (2 * 24 + 2 * 4 + 1), 2 * 2
    assert outputs.requires_grad
    assert sum(sizes.values()) == 100 * (4 * floats + 8 * indices) + 4 * 4


def test_unknown_experts_are_recomputed_with_a_warning():
    plain = adapt(nn.ModuleDict({"experts": Unknown(64)}), ["experts.weight"])
    ours = copy.deepcopy(plain)
    fuse_experts(ours)
    (warning,) = expert_warnings(ours)
    assert "the adapter on Unknown" in warning
    tokens, grads, saved = torch.randn(5, 64).requires_grad_(), [], []
    for model in (plain, ours):
        with kept() as sizes:
            outputs = model.experts(tokens, power=3)
        leaves = [tokens, *(one for one in model.parameters() if one.requires_grad)]
        grads.append(torch.autograd.grad(outputs.sum(), leaves))
        saved.append(sum(sizes.values()))
    torch.testing.assert_close(*grads, rtol=0, atol=0)
    assert saved[0] > 4 * 64 * 64 * 4 and saved[1] <= tokens.nbytes


def test_experts_that_only_look_usual_are_not_admitted(monkeypatch):
    plain = adapt(base("Qwen3-MoE"))
    kind = type(experts_of(plain).get_base_layer())
    usual = kind.forward
    monkeypatch.setattr(kind, "forward", lambda *args: usual(*args).clamp(-5, 5))
    ours = fused(plain)
    assert len(expert_warnings(ours)) == 1
    assert_same(results(ours), results(plain))


def test_a_change_in_pefts_arithmetic_is_noticed(monkeypatch):
    plain, wrapper = adapt(base("Qwen3-MoE")), peft.tuners.lora.ParamWrapper
    usual = wrapper.forward
    monkeypatch.setattr(wrapper, "forward", lambda *args: 1.01 * usual(*args))
    assert len(expert_warnings(plain)) == 1


def test_hooks_keywords_and_merged_adapters_behave_as_in_peft():
    plain = experts_of(adapt(base("Qwen3-MoE")))
    ours = copy.deepcopy(plain)
    fuse_experts(ours)
    tokens, choices, weights = routing(9)
    expected = plain(tokens, choices, weights)
    torch.testing.assert_close(ours(tokens, top_k_weights=weights, top_k_index=choices), expected)
    with ours.get_base_layer().register_forward_hook(lambda module, args, outputs: 2 * outputs):
        torch.testing.assert_close(ours(tokens, choices, weights), 2 * expected)
    ours.merge()
    torch.testing.assert_close(ours(tokens, choices, weights), expected)
