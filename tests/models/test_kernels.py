"""Norms and rotations give their models' values, and are admitted only if they do."""

import copy
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch
from torch import nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from launcher.engines.engine import blocks
from launcher.models import experts
from launcher.models.kernels import compiler, table
from launcher.models.kernels.admission import Admission, Verdicts
from launcher.models.kernels.comparison import Differs, compare
from launcher.models.kernels.kernel import Kernel, install, installed
from launcher.models.kernels.mlp import MLP
from launcher.models.kernels.norm import RMS_NORMS
from launcher.models.kernels.rope import ROPES, Rope
from launcher.models.precision import autocast
from tests.models.test_fused import IDS, adapted, loss_and_gradients

HALF = torch.bfloat16


def of_transformers(model, name):
    return getattr(import_module(f"transformers.models.{model}.modeling_{model}"), name)


def values_and_gradients(forward, leaves):
    outputs = forward()
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    total = sum((one * torch.arange(one.numel()).sin().view(one.shape)).sum() for one in outputs)
    return [*outputs, *torch.autograd.grad(total, leaves)]


@pytest.mark.parametrize(
    "kind",
    [
        ("llama", "LlamaRMSNorm"),
        ("gemma3", "Gemma3RMSNorm"),
        ("gemma4", "Gemma4RMSNorm"),
        ("olmo2", "Olmo2RMSNorm"),
        ("llama4", "Llama4TextRMSNorm"),
    ],
    ids=lambda kind: kind[0],
)
def test_a_trained_norm_of_transposed_heads_is_its_models(kind):
    norm = of_transformers(*kind)(16)
    nn.init.normal_(norm.weight)
    heads = torch.randn(2, 5, 3, 16, requires_grad=True)

    def forward():
        return norm(heads.transpose(1, 2))

    expected = values_and_gradients(forward, [heads, norm.weight])
    assert [slot.kernel.name for slot in table.fuse(norm)] == ["rms_norm"]
    found = values_and_gradients(forward, [heads, norm.weight])
    torch.testing.assert_close(found, expected, check_stride=False)
    assert found[0].transpose(1, 2).is_contiguous()


class EpsilonOutside(LlamaRMSNorm):
    def forward(self, x):
        size = x.float().square().mean(-1, keepdim=True).sqrt() + self.variance_epsilon
        return self.weight * (x / size).to(x.dtype)


@pytest.mark.parametrize("norm", [EpsilonOutside(4096), nn.LayerNorm(16, bias=False)], ids=type)
def test_another_norm_is_left_alone(norm):
    assert table.fuse(norm) == []


def test_a_norm_is_left_alone_once_its_forward_has_changed(monkeypatch):
    forward = LlamaRMSNorm.forward
    monkeypatch.setattr(LlamaRMSNorm, "forward", lambda self, x: forward(self, x - x.mean()))
    assert table.fuse(LlamaRMSNorm(32)) == []


@pytest.mark.parametrize(
    ("model", "tensors", "angles"),
    [
        ("llama", 2, 16),
        ("phi3", 2, 12),  # Only some channels turn.
        ("olmo2", 2, 16),
        ("gpt_oss", 2, 8),
        ("cohere", 2, 16),
        ("glm4", 2, 8),
        ("gemma4", 1, 16),
    ],
)
@pytest.mark.parametrize("rows_of_angles", [1, 2])
def test_a_rotation_is_its_models(model, tensors, angles, rows_of_angles):
    rope = Rope(of_transformers(model, "apply_rotary_pos_emb"))
    heads = [torch.randn(2, 5, count, 16, requires_grad=True) for count in (4, 1)[:tensors]]
    given = *(one.transpose(1, 2) for one in heads), *torch.randn(2, rows_of_angles, 5, angles)
    expected = values_and_gradients(lambda: rope(*given), heads)
    (slot,) = table.fuse(rope)
    found = values_and_gradients(lambda: slot.kernel.forward(rope, *given), heads)
    torch.testing.assert_close(found, expected, check_stride=False)
    assert found[0].transpose(1, 2).is_contiguous()  # Or attention would copy it.
    assert compare(slot.kernel, rope, tuple(one.to(HALF) for one in given), {})


def test_a_rotation_the_other_way_is_left_alone():
    llamas = of_transformers("llama", "apply_rotary_pos_emb")
    assert table.fuse(Rope(lambda q, k, cos, sin: llamas(q, k, cos, -sin))) == []


def admitted(model, dtype=torch.float32, ids=IDS):
    admission = Admission([slot for layer in blocks(model) for slot in table.fuse(layer)])
    with torch.no_grad(), autocast(ids.device, dtype):
        model(input_ids=ids)
    return admission.conclude([admission.verdicts])


def in_dtype(model, dtype):
    for parameter in model.parameters():
        parameter.data = parameter.data.to(torch.float32 if parameter.requires_grad else dtype)
    return model


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gemma2", "phi3"])
def test_a_models_kernels_are_admitted_and_give_its_gradients(architecture, tmp_path):
    plain = adapted(tmp_path, architecture)
    for dtype in (HALF, torch.float16, torch.float32):
        model = in_dtype(copy.deepcopy(plain), dtype)
        names, failed = admitted(model, dtype)
        assert failed == {}
        assert {"lora", "rms_norm", "rope"} <= set(names)
    found = loss_and_gradients(model)
    for ours, exact in zip(found, loss_and_gradients(plain.double()), strict=True):
        assert (ours - exact).norm() <= 1e-5 * exact.norm()


def test_the_models_file_has_its_own_rotation_back_after_an_error(tmp_path):
    model, before = adapted(tmp_path), of_transformers("llama", "apply_rotary_pos_emb")
    table.fuse(layer := blocks(model)[0])
    with pytest.raises(TypeError):
        layer.self_attn(torch.ones(1, 2, model.config.hidden_size))
    assert of_transformers("llama", "apply_rotary_pos_emb") is before


def with_gradient_times(factor, outputs):
    outputs.register_hook(lambda grad: grad * factor)
    return outputs


def with_last_value_lost(outputs):
    return torch.cat([outputs.flatten()[:-1], outputs.new_zeros(1)]).view(outputs.shape)


def with_other_epsilon(module, inputs):
    other = copy.copy(module)
    other.variance_epsilon *= 2
    return RMS_NORMS[0].forward(other, inputs)


def only_in_half(fault):
    """As a compiled kernel's would be, since the one for float32 is another."""

    def forward(module, inputs):
        outputs = RMS_NORMS[0].forward(module, inputs)
        return fault(outputs) if inputs.dtype == HALF else outputs

    return forward


WRONG_NORMS = {
    "half a percent": only_in_half(lambda outputs: outputs * 1.005),
    "a gradient's half percent": only_in_half(lambda outputs: with_gradient_times(1.005, outputs)),
    "one value": only_in_half(with_last_value_lost),
    "not a number": only_in_half(lambda outputs: outputs * torch.nan),
    "dtype": only_in_half(lambda outputs: outputs.float()),
    "below all rounding": lambda module, inputs: RMS_NORMS[0].forward(module, inputs) * 1.0003,
    "epsilon": with_other_epsilon,
}


@pytest.mark.parametrize("fault", WRONG_NORMS)
def test_a_subtly_wrong_kernel_is_seen_in_half_precision(fault):
    norm = LlamaRMSNorm(4096).to(HALF).requires_grad_(False)
    norm.weight.normal_(1, 0.3, generator=torch.Generator().manual_seed(0))
    given = (torch.empty(1, 24, 4096, dtype=HALF),)
    assert compare(RMS_NORMS[0], norm, given, {})
    with pytest.raises(Differs):
        compare(replace(RMS_NORMS[0], forward=WRONG_NORMS[fault]), norm, given, {})


def test_an_mlp_that_is_off_by_a_percent_is_seen_in_half_precision_alone(tmp_path):
    def wrong(module, inputs):
        return MLP.forward(module, inputs) * (1.01 if inputs.dtype == HALF else 1)

    mlp = blocks(in_dtype(adapted(tmp_path), HALF))[0].mlp
    given = (torch.empty(1, 24, mlp.hidden_size, dtype=HALF),)
    with autocast(IDS.device, HALF):
        assert compare(MLP, mlp, given, {})
        with pytest.raises(Differs):
            compare(replace(MLP, forward=wrong), mlp, given, {})


def test_a_kernel_that_forgets_a_new_adapter_is_seen(tmp_path):
    linear = blocks(adapted(tmp_path))[0].mlp.up_proj
    nn.init.zeros_(linear.lora_B["default"].weight)
    forgetful = Kernel("lora", bool, lambda module, inputs: module.base_layer(inputs))
    with pytest.raises(Differs, match="output 1"):
        compare(forgetful, linear, (torch.empty(1, 24, linear.in_features),), {})


@pytest.mark.parametrize(
    ("forward", "why"),
    [
        (lambda module, q, k, cos, sin: (q, k), "in Rope, output 1 is off by"),
        (lambda *_: 1 / 0, "in Rope, it raised ZeroDivisionError"),
    ],
)
def test_a_wrong_kernel_never_computes_and_the_others_stay(forward, why, tmp_path, monkeypatch):
    plain = adapted(tmp_path)
    monkeypatch.setattr(table, "KERNELS", [replace(ROPES[0], forward=forward), *table.KERNELS])
    names, failed = admitted(model := copy.deepcopy(plain))
    assert list(failed) == ["rope"] and failed["rope"].startswith(why)
    assert "rope" not in names and {"lora", "rms_norm"} <= set(names)
    torch.testing.assert_close(model(IDS).logits, plain(IDS).logits)


@pytest.mark.parametrize("other", [Verdicts(), Verdicts({0}, {"rms_norm": "why"})])
def test_a_kernel_is_on_only_if_it_has_passed_on_every_rank(other):
    norm = LlamaRMSNorm(16)
    admission = Admission([install(RMS_NORMS[0], norm)])
    norm(torch.ones(3, 16))
    assert admission.verdicts == Verdicts({0})
    assert admission.conclude([admission.verdicts, other]) == ([], other.failed)
    assert installed(norm) is None


def test_a_call_without_tokens_decides_nothing(tmp_path):
    """Some mixtures call each of their experts, also one to which no token was routed."""
    mlp = blocks(adapted(tmp_path))[0].mlp
    admission = Admission(table.fuse(mlp))
    mlp(torch.ones(0, mlp.hidden_size))
    assert admission.verdicts == Verdicts()
    mlp(torch.ones(3, mlp.hidden_size))
    assert admission.conclude([admission.verdicts]) == (["mlp"], {})


@pytest.mark.parametrize("dtype", [HALF, torch.float32])
def test_experts_are_admitted_on_the_device_only_with_a_right_product(dtype, tmp_path, monkeypatch):
    options = {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}
    plain = in_dtype(adapted(tmp_path, "qwen3_moe", **options), dtype)
    names, failed = admitted(copy.deepcopy(plain), dtype)
    assert "experts" in names and failed == {}
    project = experts.project
    monkeypatch.setattr(experts, "project", lambda *given: project(*given) * 1.01)
    assert list(admitted(plain, dtype)[1]) == ["experts"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "architecture",
    ["qwen3", *(pytest.param(one, marks=pytest.mark.slow) for one in ("gemma2", "qwen3_moe"))],
)
def test_on_a_gpu_the_kernels_are_admitted_there(architecture, tmp_path):
    model, failures = in_dtype(adapted(tmp_path, architecture), HALF).cuda(), []
    compiler.turn(bool(find_spec("triton")), compiler.Observer(failed=failures.append))
    try:
        names, failed = admitted(model, HALF, IDS.cuda())
    finally:
        compiler.turn(False)
    assert (failed, failures) == ({}, [])
    assert {"lora", "rms_norm", "rope"} <= set(names)


def test_a_users_kernel_is_not_offered_the_layer_that_is_checkpointed(tmp_path):
    layer, offered = blocks(adapted(tmp_path))[0], []
    table.fuse(layer, ["mine"], {"mine": offered.append})
    assert layer.mlp in offered and layer not in offered
