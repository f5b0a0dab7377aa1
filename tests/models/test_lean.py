"""Modules with their own backward pass give the values of PEFT and transformers, and keep less."""

import copy

import peft
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from launcher.engines.engine import blocks
from launcher.models.fused import fuse, is_fused_mlp
from launcher.models.precision import autocast
from tests import reference, tiny

IDS = torch.arange(3, 43).view(2, 20)


def adapted(folder, architecture="llama", settings=None, **options):
    base = reference.base(tiny.model(folder, architecture, **settings or {}))
    for parameter in base.parameters():
        if parameter.ndim == 1:  # Norms start as ones and biases as zeros, which would hide much.
            parameter.data += torch.randn_like(parameter) / 4
    options = {"r": 4, "lora_alpha": 12, "target_modules": "all-linear"} | options
    plain = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False, **options))
    return plain.train()


def made_lean(plain):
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
    ("architecture", "settings", "options", "lean_mlp"),
    [
        ("llama", {"mlp_bias": True, "attention_bias": True}, {}, True),
        ("qwen3", {}, {"use_rslora": True, "rank_pattern": {"down_proj": 1}}, True),
        ("gemma2", {}, {}, True),  # Another activation, and a norm of its own.
        ("phi3", {}, {}, False),
        ("llama", {}, {"target_modules": ["down_proj"]}, True),
        ("llama", {}, {"modules_to_save": ["input_layernorm"]}, True),
        ("llama", {"mlp_bias": True}, {"bias": "all"}, False),
        ("llama", {"mlp_bias": True, "attention_bias": True}, {"lora_bias": True}, False),
        ("llama", {}, {"lora_dropout": 0.3}, False),
        ("llama", {}, {"use_dora": True}, False),
    ],
)
def test_loss_and_gradients_are_the_libraries(architecture, settings, options, lean_mlp, tmp_path):
    plain = adapted(tmp_path, architecture, settings, **options)
    assert any(map(is_fused_mlp, plain.modules())) == lean_mlp
    found = loss_and_gradients(made_lean(plain))
    for ours, exact in zip(found, loss_and_gradients(plain.double()), strict=True):
        assert (ours - exact).norm() <= 1e-5 * exact.norm()


@pytest.mark.parametrize("kept_in_float32", [(), ("down_proj", "q_proj", "norm")])
def test_half_precision_is_no_further_from_float32_than_the_libraries(kept_in_float32, tmp_path):
    plain = adapted(tmp_path)
    _, exact = loss_and_gradients(plain)
    for name, parameter in plain.named_parameters():
        if not parameter.requires_grad and not any(part in name for part in kept_in_float32):
            parameter.data = parameter.data.bfloat16()
    ours, theirs = (
        (loss_and_gradients(model, torch.bfloat16)[1] - exact).norm()
        for model in (made_lean(plain), plain)
    )
    assert ours < 1.25 * theirs


def test_an_mlp_keeps_two_wide_tensors_and_not_four(tmp_path):
    def wide_tensors(model):
        kept, width = {}, model.config.intermediate_size

        def keep(tensor):
            if tensor.numel() == IDS.numel() * width:
                kept[tensor.data_ptr()] = tensor
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            model(input_ids=IDS)
        return len(kept) / model.config.num_hidden_layers

    plain = adapted(tmp_path)
    assert (wide_tensors(made_lean(plain)), wide_tensors(plain)) == (2, 4)


@pytest.mark.parametrize("training", [True, False], ids=["a CPU's product", "a GPU's product"])
def test_an_int8_layer_drops_its_input_and_gives_the_same_gradient(training):
    from bitsandbytes.nn import Linear8bitLt

    layer = Linear8bitLt(32, 16, bias=False, has_fp16_weights=False).to("cpu").train(training)
    source = torch.randn(4, 32, requires_grad=True)

    def kept_and_gradient():
        inputs = source * 2
        storage, loss = StorageWeakRef(inputs.untyped_storage()), layer(inputs).sum()
        del inputs
        return not storage.expired(), torch.autograd.grad(loss, source)[0]

    kept, expected = kept_and_gradient()
    fuse(layer)
    still_kept, gradient = kept_and_gradient()
    assert (kept, still_kept) == (True, False)
    assert gradient.equal(expected)
