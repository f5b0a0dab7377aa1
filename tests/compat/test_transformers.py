"""transformers still does what launcher/compat/transformers.py relies on."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    GenerationConfig,
    LlamaForCausalLM,
    dynamic_module_utils,
)

from launcher.compat import transformers as compat
from tests import tiny

GATE_UP = "model.layers.0.mlp.experts.gate_up_proj"


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """Its experts are stored apart, and fused on loading."""
    return tiny.model(tmp_path_factory.mktemp("mixture"), "qwen3_moe")


def skeleton(folder):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))


def test_every_stored_tensor_is_read_through_our_function(llama):
    asked = []

    def read(stored, dtype):
        asked.append((stored.dtype, dtype))
        return torch.full_like(stored, 7, dtype=dtype)

    with compat.reading_with(read):
        model = AutoModelForCausalLM.from_pretrained(llama, dtype=torch.bfloat16)
    assert asked == [(torch.float32, torch.bfloat16)] * len(load_file(llama / "model.safetensors"))
    assert all((parameter == 7).all() for parameter in model.parameters())


def test_conversions_can_be_taken_over_and_run_after_loading(mixture):
    later = []

    def handle(sources, convert):
        later.append(lambda: convert(sources))
        return {name: torch.zeros_like(tensor) for name, tensor in convert(sources).items()}

    with compat.converting_with(handle):
        assert not AutoModelForCausalLM.from_pretrained(mixture).get_parameter(GATE_UP).any()
    expected = AutoModelForCausalLM.from_pretrained(mixture).state_dict()
    found = {name: tensor for run in later for name, tensor in run().items()}
    assert found[GATE_UP].equal(expected[GATE_UP])


def test_keys_are_matched_and_converted_as_on_loading(mixture):
    stored, model = load_file(mixture / "model.safetensors"), skeleton(mixture)
    expected = AutoModelForCausalLM.from_pretrained(mixture).state_dict()
    matches = compat.match_keys(model, [*stored, "unknown.weight"])
    assert {match.key for match in matches} == stored.keys()
    assert {match.name for match in matches} == expected.keys()
    experts = [match for match in matches if match.name == GATE_UP]
    assert compat.convert(model, experts, stored)[GATE_UP].equal(expected[GATE_UP])
    torch.testing.assert_close(compat.convert_back(model, expected), stored, rtol=0, atol=0)


def test_only_the_conversions_that_a_model_remembers_are_undone(mixture):
    loaded, model = AutoModelForCausalLM.from_pretrained(mixture), skeleton(mixture)
    compat.set_conversions(model, [])
    assert GATE_UP in compat.convert_back(model, loaded.state_dict())
    assert compat.conversions(loaded)
    compat.set_conversions(model, compat.conversions(loaded))
    assert GATE_UP not in compat.convert_back(model, loaded.state_dict())


def test_the_attention_implementation_is_the_one_that_was_set(llama):
    model = skeleton(llama)
    for name in ("eager", "sdpa"):
        model.set_attn_implementation(name)
        assert compat.attention_implementation(model) == name


def test_an_architecture_is_built_from_its_config_in_a_dtype(llama):
    model = compat.from_config(LlamaForCausalLM, AutoConfig.from_pretrained(llama), torch.float16)
    assert (type(model), model.dtype) == (LlamaForCausalLM, torch.float16)


def test_float32_modules_are_those_that_loading_does_not_cast(llama):
    class Delicate(LlamaForCausalLM):
        _keep_in_fp32_modules_strict = ("lm_head",)

    model = Delicate.from_pretrained(llama, dtype=torch.bfloat16)
    kept = [name for name, one in model.named_parameters() if one.dtype == torch.float32]
    assert kept == [f"{name}.weight" for name in compat.float32_modules(model)] != []
    assert not compat.float32_modules(skeleton(llama))


def test_encoders_have_a_masked_lm():
    assert [compat.has_masked_lm(kind) for kind in ("bert", "llama", None)] == [True, False, False]


def test_edited_generation_settings_have_no_mark_of_being_derived(llama):
    derived = GenerationConfig.from_model_config(AutoConfig.from_pretrained(llama))
    settings = json.loads(derived.to_json_string())
    marks = [key for key in settings if key.startswith("_")]
    compat.mark_as_edited(settings)
    assert marks and settings.keys().isdisjoint(marks)


def test_nobody_is_asked_whether_to_trust_code(monkeypatch):
    monkeypatch.setattr("builtins.input", lambda prompt: "y")
    question = None, "some/model", False, True
    assert dynamic_module_utils.resolve_trust_remote_code(*question)
    with compat.never_asking_for_trust(), pytest.raises(ValueError, match="trust_remote_code"):
        dynamic_module_utils.resolve_trust_remote_code(*question)


def test_a_model_tells_whether_its_tensors_were_converted(llama, mixture):
    models = map(AutoModelForCausalLM.from_pretrained, (llama, mixture))
    assert list(map(compat.was_converted, models)) == [False, True]


def test_keys_that_are_expected_to_be_unused_are_not_reported(llama):
    class Shallow(LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            del self.model.layers[1], self.model.norm
            compat.expect_unused(self, [r"layers\.1\."])

    _, report = Shallow.from_pretrained(llama, output_loading_info=True)
    assert report["unexpected_keys"] == {"model.norm.weight"}
