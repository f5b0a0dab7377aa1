"""A merge into a quantized release is its dequantized twin plus the adapter, stored plainly."""

import json
import re

import pytest
from peft import LoraConfig
from safetensors.torch import load_file

from launcher.config.merge import MergeConfig
from launcher.errors import InputError
from launcher.merging.needs import memory_needed
from tests.families import quantized
from tests.matrix import slow_except
from tests.merging import cases

BUILDERS = quantized.RELEASES | {"GPT-2, nf4": lambda at: quantized.bitsandbytes("GPT-2", at)}
QUICK = ["gpt-oss, MXFP4", "DeepSeek-V3, FP8", "Ministral 3, FP8 per tensor", "GPT-2, nf4"]


def adapter_for(twin, folder):
    """On a projection of each layer, and on one of the experts' two tensors."""
    names = [name for name, _ in cases.load(twin).named_parameters()]
    layers = [name[:-7] for name in names if re.search(r"(o|o_b|c)_proj\.weight", name)]
    experts = [name for name in names if name.endswith("experts.down_proj")]
    config = LoraConfig(r=4, target_modules=layers, target_parameters=experts or None)
    return cases.make_adapter(twin, folder, config)


@pytest.mark.parametrize(
    "name", slow_except([(name,) for name in QUICK], [(name,) for name in BUILDERS])
)
def test_the_merge_streams_into_the_dequantized_weights(name, tmp_path):
    release, twin = BUILDERS[name](tmp_path)
    trained = adapter_for(twin, adapter := tmp_path / "adapter")
    exact = cases.merge(adapter, tmp_path / "exact", base=release, dtype="float32")
    assert cases.difference(cases.load(tmp_path / "exact"), trained, cases.IDS[:, :40]) < 1e-4
    report = cases.merge(adapter, tmp_path / "merged", base=release)
    for one in (exact, report):
        assert one.streamed and one.checks == ["load", "probe", "read_back", "logits"]
    dtype = "bfloat16" if "FP" in name else "float32"  # That of what bitsandbytes was given.
    assert report.dtype == dtype
    settings = (tmp_path / "merged/config.json").read_text()
    assert "quantization_config" not in settings and json.loads(settings)["dtype"] == dtype
    merged, wide = (load_file(tmp_path / f"{one}/model.safetensors") for one in ("merged", "exact"))
    assert merged.keys() == load_file(twin / "model.safetensors").keys()
    for key, tensor in merged.items():
        assert tensor.equal(wide[key].to(tensor.dtype))
        assert tensor.itemsize > 1


def test_the_job_asks_for_the_memory_of_the_dequantized_model(tmp_path):
    release, twin = quantized.mxfp4("gpt-oss", tmp_path)
    needs = [memory_needed(base, MergeConfig(), whole=True) for base in (release, twin)]
    assert needs[0] == needs[1]


def test_another_format_is_refused_with_advice(tmp_path):
    release, twin = quantized.fp8("Qwen3", tmp_path)
    adapter_for(twin, tmp_path / "adapter")
    cases.edit(release / "config.json", quantization_config={"quant_method": "awq"})
    with pytest.raises(InputError, match=r"stored quantized \(awq\).*--base.*base_model"):
        cases.merge(tmp_path / "adapter", tmp_path / "merged", base=release)
