"""Each check fails when it should, and bad adapters are refused with their cause."""

import json
import shutil

import peft
import pytest
import torch
from peft import LoraConfig
from peft.tuners.lora import Linear
from safetensors.torch import load_file, save_file

from launcher.errors import InputError, RunError
from launcher.merging import configs, reference, stream, writing
from tests.merging import cases


def test_the_probe_finds_an_update_that_is_one_percent_off(lora, tmp_path, monkeypatch):
    right = Linear.forward
    monkeypatch.setattr(Linear, "forward", lambda s, x: 1.01 * right(s, x) - s.base_layer(x) / 100)
    with pytest.raises(RunError, match="differs from base plus adapter"):
        cases.merge(lora, tmp_path / "merged", dtype="bfloat16")
    assert not list(tmp_path.glob("*/"))


def test_the_probe_finds_a_linear_layer_that_is_no_plain_product(lora, tmp_path, monkeypatch):
    right = torch.nn.Linear.__init__

    class Scaled(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    def scaled(self, *arguments, **options):
        right(self, *arguments, **options)
        if self.bias is not None:  # Those of attention.
            self.__class__ = Scaled

    monkeypatch.setattr(torch.nn.Linear, "__init__", scaled)
    with pytest.raises(RunError, match="differs from base plus adapter"):
        cases.merge(lora, tmp_path / "merged")


def test_reading_back_finds_one_flipped_bit(lora, tmp_path, monkeypatch):
    right = writing.read_back

    def flip_first(folder, *arguments):
        content = bytearray((folder / "model.safetensors").read_bytes())
        content[len(content) // 2] ^= 1
        (folder / "model.safetensors").write_bytes(content)
        right(folder, *arguments)

    monkeypatch.setattr(writing, "read_back", flip_first)
    with pytest.raises(RunError, match="read back with other values"):
        cases.merge(lora, tmp_path / "merged")
    assert not list(tmp_path.glob("*/"))


def test_reading_back_finds_a_saved_module_that_was_left_out(bases, tmp_path, monkeypatch):
    cases.make_adapter(
        bases("llama"), tmp_path / "adapter", LoraConfig(modules_to_save=["lm_head"])
    )
    right = stream.Stream._edit

    def forgetful(self, adapter, name, buffers):
        if "lm_head" in name:
            return lambda rows, before: before
        return right(self, adapter, name, buffers)

    monkeypatch.setattr(stream.Stream, "_edit", forgetful)
    with pytest.raises(RunError, match="other values than the adapter holds"):
        cases.merge(tmp_path / "adapter", tmp_path / "merged")


@pytest.mark.parametrize("name", ["best.safetensors", "adapter_model.bin"])
def test_a_named_file_is_never_exchanged_for_another(lora, name, tmp_path):
    adapter = shutil.copytree(lora, tmp_path / "adapter")
    (adapter / name).touch()
    with pytest.raises(InputError, match=f"not {name}"):
        cases.merge(adapter / name, tmp_path / "merged")


def test_comparing_logits_finds_a_wrong_config_in_bfloat16_too(lora, tmp_path, monkeypatch):
    right = configs.model_config
    monkeypatch.setattr(configs, "model_config", lambda *a: right(*a) | {"rms_norm_eps": 1e-4})
    with pytest.raises(RunError, match="logits differ"):
        cases.merge(lora, tmp_path / "merged", dtype="bfloat16")


def test_large_models_are_compared_only_when_asked(lora, tmp_path, monkeypatch):
    monkeypatch.setattr(reference, "ALWAYS_COMPARED", 1000)
    report = cases.merge(lora, tmp_path / "merged")
    assert report.checks == ["load", "probe", "read_back"]
    assert "--compare" in report.not_checked["logits"]
    assert "logits" in cases.merge(lora, tmp_path / "merged", compare=True, replace=True).checks


def each(change):
    return lambda tensors: {key: change(key, tensor) for key, tensor in tensors.items()}


BAD_TENSORS = {
    "is empty.*ZeRO-3": lambda tensors: {},
    "zero-size.*ZeRO-3": each(lambda key, t: torch.empty(0) if "up_proj" in key else t),
    "has the shape.*FSDP": each(lambda key, t: t.flatten()[:9].clone()),
    "has the shape.*another model": each(lambda key, t: t.repeat(1, 2)),
    "changes nothing.*before training": each(lambda key, t: t * ("lora_B" not in key)),
    "NaN.*diverged": each(lambda key, t: t * torch.nan if "1.mlp" in key else t),
    "no place for.*layers.2": lambda ts: (
        ts | {k.replace("layers.1", "layers.2"): t.clone() for k, t in ts.items()}
    ),
    "calls for.*down_proj.*lacks": lambda ts: {
        k: t for k, t in ts.items() if "1.mlp.down" not in k
    },
    "too large for float16": each(lambda key, t: t * 1e4),
}


@pytest.mark.parametrize("cause", BAD_TENSORS)
def test_bad_tensors_are_refused_with_their_cause(lora, cause, tmp_path):
    weights = shutil.copytree(lora, tmp_path / "adapter") / "adapter_model.safetensors"
    save_file(BAD_TENSORS[cause](load_file(lora / weights.name)), weights)
    with pytest.raises(InputError, match=cause):
        cases.merge(tmp_path / "adapter", tmp_path / "merged", dtype="float16")
    assert list(tmp_path.glob("*/")) == [tmp_path / "adapter"]


BAD_SETTINGS = {
    "pissa rewrote the base": {"init_lora_weights": "pissa"},
    "olora rewrote the base": {"init_lora_weights": "OLoRA"},
    "differently on each token": {"alora_invocation_tokens": [1]},
    "names no base model": {"base_model_name_or_path": None},
    "no folder /no/such.*--base": {"base_model_name_or_path": "/no/such"},
    "names no peft_type": {"peft_type": None},
    "does not fit.*not found": {"target_modules": ["query"]},
    "lacks the tensor.*lm_head": {"modules_to_save": ["lm_head"]},
    "does not know use_future": {"use_future": True, "also_new": None, "merge_weights": True},
    "learns prompts": {"peft_type": "PROMPT_TUNING"},
}


@pytest.mark.filterwarnings("ignore:Unexpected keyword")
@pytest.mark.parametrize("cause", BAD_SETTINGS)
def test_settings_that_cannot_merge_are_refused_with_their_cause(lora, cause, tmp_path):
    file = shutil.copytree(lora, tmp_path / "adapter") / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | BAD_SETTINGS[cause]))
    with pytest.raises(InputError, match=cause):
        cases.merge(tmp_path / "adapter", tmp_path / "merged")


def test_an_adapter_config_with_a_bom_and_crlf_merges_alike(lora, tmp_path):
    file = shutil.copytree(lora, tmp_path / "adapter") / "adapter_config.json"
    file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert cases.merge(tmp_path / "adapter", tmp_path / "merged").changed == 14


@pytest.mark.parametrize(
    "config", [LoraConfig(use_dora=True), peft.HRAConfig(target_modules=["q_proj"])]
)
def test_an_untrained_adapter_that_is_only_nearly_the_identity_is_refused(bases, config, tmp_path):
    cases.make_adapter(bases("llama"), tmp_path / "adapter", config, size=0)
    with pytest.raises(InputError, match="changes nothing"):
        cases.merge(tmp_path / "adapter", tmp_path / "merged")


def test_a_converted_pissa_adapter_is_right_for_the_original_base(bases, tmp_path):
    model = peft.get_peft_model(
        cases.load(bases("llama")), LoraConfig(r=4, init_lora_weights="pissa")
    )
    model.peft_config["default"].init_lora_weights = True
    model.save_pretrained(tmp_path / "start")
    model.peft_config["default"].init_lora_weights = "pissa"
    for parameter in (p for p in model.parameters() if p.requires_grad):
        parameter.data.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(
        tmp_path / "adapter", path_initial_model_for_weight_conversion=str(tmp_path / "start")
    )
    cases.merge(tmp_path / "adapter", tmp_path / "merged")
    assert cases.difference(cases.load(tmp_path / "merged"), model.eval()) < 1e-4


def test_a_bin_file_with_more_than_tensors_is_not_unpickled(lora, tmp_path):
    (tmp_path / "adapter").mkdir()
    shutil.copy(lora / "adapter_config.json", tmp_path / "adapter")
    torch.save({"config": LoraConfig()}, tmp_path / "adapter/adapter_model.bin")
    with pytest.raises(InputError, match="Python objects"):
        cases.merge(tmp_path / "adapter", tmp_path / "merged")


def test_a_truncated_adapter_is_refused(lora, tmp_path):
    weights = shutil.copytree(lora, tmp_path / "adapter") / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4])
    with pytest.raises(InputError, match="cut short"):
        cases.merge(tmp_path / "adapter", tmp_path / "merged")


def test_rotations_are_not_summed(bases, lora, tmp_path):
    cases.make_adapter(bases("llama"), tmp_path / "hra", peft.HRAConfig(target_modules=["q_proj"]))
    with pytest.raises(InputError, match="cannot be weighted or combined"):
        cases.merge([lora, tmp_path / "hra"], tmp_path / "merged")
