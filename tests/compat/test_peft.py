"""PEFT still does what launcher/compat/peft.py relies on."""

from collections import OrderedDict
from contextlib import contextmanager

import peft
import pytest
import torch
from torch import nn

from launcher.compat import peft as compat


def model():
    return nn.Sequential(OrderedDict(first=nn.Linear(4, 4), second=nn.Linear(4, 4)))


def test_the_operands_of_a_plain_layer_give_its_output():
    layer = compat.lora_linear(nn.Linear(4, 3).requires_grad_(False), rank=2, alpha=6)
    weight, bias, a, b, scale, *_ = compat.plain_operands(layer)
    inputs = torch.randn(5, 4)
    assert scale == 3 and a.all() and b.all()
    torch.testing.assert_close(layer(inputs), inputs @ (weight + scale * b @ a).T + bias)


@pytest.mark.parametrize("options", [{"use_dora": True}, {"lora_bias": True}, {"bias": "all"}])
def test_a_layer_that_does_more_has_no_operands(options):
    adapted = peft.get_peft_model(model(), peft.LoraConfig(target_modules=["first"], **options))
    assert compat.plain_operands(adapted.first) is None


@pytest.mark.parametrize("kind", [peft.LoraConfig, peft.LoHaConfig])
def test_each_target_is_adapted_inside_our_context(kind):
    base, config, seen = model(), kind(target_modules=["second"]), []
    second = base.second

    @contextmanager
    def around(target):
        seen.append((target, base.second is target))
        yield
        seen.append((target, base.second is target))

    with compat.around_each_target(config, around):
        peft.get_peft_model(base, config)
    assert seen == [(second, True), (second, False)]


def test_tensors_are_renamed_for_loading_and_not_loaded():
    adapted = peft.get_peft_model(model(), peft.LoraConfig(target_modules=["first"]))
    tensors = {k: torch.ones_like(t) for k, t in peft.get_peft_model_state_dict(adapted).items()}
    renamed = compat.as_loaded(adapted, tensors)
    assert renamed.keys() == {name for name, p in adapted.named_parameters() if p.requires_grad}
    assert not adapted.first.lora_B["default"].weight.any()


@pytest.mark.filterwarnings("ignore:Adapter 'default' was saved with PEFT")
@pytest.mark.parametrize(("settings", "factor"), [({}, 2), ({"peft_version": peft.__version__}, 1)])
def test_a_file_without_a_version_is_loaded_as_an_old_one(settings, factor):
    config = peft.LoraConfig(target_modules=["attention"])
    compat.note_version(config, settings)
    base = nn.Sequential(OrderedDict(attention=nn.MultiheadAttention(4, 1)))
    adapted = peft.get_peft_model(base, config)
    tensors = {k: torch.ones_like(t) for k, t in peft.get_peft_model_state_dict(adapted).items()}
    assert max(one.max() for one in compat.as_loaded(adapted, tensors).values()) == factor


@pytest.mark.parametrize("transposed", [True, False])
def test_the_factors_of_experts_give_pefts_update(transposed):
    base = nn.ParameterDict({"up": torch.zeros(2, 4, 5), "down": torch.zeros(2, 5, 4)})
    base.is_transposed = transposed
    inner = compat.lora_parameter(base, "up", rank=3, alpha=6)
    outer = compat.lora_parameter(inner, "down", rank=3, alpha=6)
    assert compat.parameter_wrappers(outer) == ([outer, inner], base)
    a, b, scale, swapped = compat.expert_factors(inner)
    product = scale * b[:, 1::2] @ a[3:]
    assert swapped != transposed and product.all()
    expected = inner.get_delta_weight("default")[1]
    torch.testing.assert_close(product if swapped else product.T, expected)
