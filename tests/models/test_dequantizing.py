"""Quantized releases load as their twins, which transformers dequantized, and train like them."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from launcher.artifacts import hub, quantization
from launcher.checks import base as checks
from launcher.checks.end_token import unlearnt
from launcher.config.schema import Config
from launcher.models import dequantizing, loading, stored
from launcher.models.base import load_base
from tests import reference, tiny
from tests.families import catalog, quantized
from tests.matrix import slow_except
from tests.merging.cases import edit
from tests.training import runs

FLOATS = [name for name in quantized.RELEASES if "FP8" in name or "MXFP4" in name]


def config_of(dtype="float32", quantize=None, **sections):
    model = {"name": "base", "dtype": dtype, "quantize": quantize}
    return Config(output="run", model=model, data={"train": "rows"}, **sections)


def unplaced(folder, **settings):
    return load_base(config_of(**settings), hub.pin(str(folder)), torch.device("cpu"))


def placed(folder, **settings):
    model, weights = unplaced(folder, **settings)
    for parameter in model.requires_grad_(False).parameters():
        weights.place(parameter, "cpu")
    return model


@pytest.mark.parametrize("name", FLOATS)
def test_a_release_is_dequantized_only_as_each_weight_is_placed(name, tmp_path, monkeypatch):
    monkeypatch.setattr(dequantizing, "_AT_ONCE", 250)  # So that pieces begin inside blocks.
    release, twin = quantized.RELEASES[name](tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(
            dequantizing.QuantizedTensor, "part", lambda *_: pytest.fail("read too early")
        )
        assert unplaced(release)[1].fusions
    for dtype in ("float32", "bfloat16"):
        ours, theirs = placed(release, dtype=dtype), placed(twin, dtype=dtype)
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=0, rtol=0)
    assert not hasattr(ours.config, "quantization_config")


@pytest.mark.parametrize(
    ("build", "family", "method"),
    [
        (quantized.mxfp4, "gpt-oss", "Mxfp4Config"),
        (lambda *given: quantized.fp8(*given, block=(8, 8)), "Qwen3-MoE", "FineGrainedFP8Config"),
    ],
)
def test_transformers_takes_these_checkpoints_for_the_same_model(build, family, method, tmp_path):
    import transformers

    release, _ = build(family, tmp_path)
    option = getattr(transformers, method)(dequantize=True)
    expected = catalog.released(release, quantization_config=option).state_dict()
    torch.testing.assert_close(placed(release).state_dict(), expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("family", "kind", "options"),
    [
        ("Llama 3", "nf4", {"bnb_4bit_quant_storage": torch.bfloat16}),
        ("Qwen2.5", "fp4", {"llm_int8_skip_modules": ["lm_head", "model.layers.0.mlp"]}),
        ("GPT-2", "nf4", None),
        ("Qwen3-MoE", "int8", None),
    ],
)
def test_a_bitsandbytes_checkpoint_keeps_its_bits(family, kind, options, tmp_path):
    release, twin = quantized.bitsandbytes(family, tmp_path, kind, options)
    ours, theirs = placed(release), catalog.released(release, device_map="cpu")
    assert list(map(type, ours.modules())) == list(map(type, theirs.modules()))
    for layer in theirs.modules():
        layer.training = type(layer).__module__.startswith("bitsandbytes")
    ids = torch.arange(40)[None]
    torch.testing.assert_close(ours(ids).logits, theirs(ids).logits, atol=1e-5, rtol=0)
    expected, layout = load_file(twin / "model.safetensors"), quantization.layout(release)
    state = stored.state(
        release, layout, dequantizing.transposed_keys(placed(twin), layout.quantized)
    )
    assert state.keys() == expected.keys()
    for key in layout.quantized:
        found = torch.cat([state[key][:3], state[key][3:]])
        torch.testing.assert_close(found, expected[key], atol=1e-7, rtol=1e-6)


def test_model_quantize_applies_to_the_dequantized_weights(tmp_path):
    release, twin = quantized.fp8("Qwen3-MoE", tmp_path)
    ids = torch.arange(40)[None]
    logits = placed(release, quantize="nf4")(ids).logits
    assert logits.equal(placed(twin, quantize="nf4")(ids).logits)
    assert not torch.allclose(logits, placed(twin)(ids).logits, atol=1e-2)


def test_an_unlearnt_end_token_is_found_in_a_quantized_head(tmp_path):
    release, _ = quantized.fp8("Qwen3", tmp_path)
    tensors = load_file(release / "model.safetensors")
    head = tensors["lm_head.weight"].float()
    head[2] = head[3]
    scales = head.abs().amax(1, keepdim=True) / 448
    tensors["lm_head.weight"] = (head / scales).to(torch.float8_e4m3fn)
    save_file(tensors | {"lm_head.weight_scale": scales}, release / "model.safetensors")
    config, model = config_of(), hub.pin(str(release))
    assert unlearnt(config, model, loading.skeleton(config, model, None), [2, 5]) == [2]
    assert placed(release).lm_head.weight.equal(tensors["lm_head.weight"].float() * scales)


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("name", "engine", "adapter"),
    slow_except(
        [("gpt-oss, MXFP4", "fsdp", {})],
        [
            ("gpt-oss, MXFP4", "fsdp", {}),
            ("DeepSeek-V3, FP8", "zero3", {}),
            ("Qwen3, FP8", "ddp", {"use_dora": True}),
        ],
    ),
)
def test_two_ranks_train_a_release_as_one_trains_its_twin(name, engine, adapter, tmp_path):
    release, twin = quantized.RELEASES[name](tmp_path)
    sections = {"train": {"steps": 3}, "adapter": adapter}
    run = runs.new_run(tmp_path / "ours", release, **sections)
    expected = runs.new_run(tmp_path / "theirs", twin, **sections)
    assert runs.train(run, engine, 2) and runs.train(expected)
    runs.assert_same_run(run, expected)


@pytest.mark.ranks
def test_a_fully_trained_release_is_a_plain_model(tmp_path):
    release, twin = quantized.fp8("Qwen3-MoE", tmp_path)
    run = runs.new_run(tmp_path, release, train={"steps": 3}, adapter={"type": "none"})
    assert runs.train(run)
    assert "quantization_config" not in json.loads((run.model / "config.json").read_text())
    files = (folder / "model.safetensors" for folder in (run.model, twin))
    assert load_file(next(files)).keys() == load_file(next(files)).keys()
    losses = [
        reference.loss(reference.base(one), tiny.tokenizer(), runs.HELD_OUT)
        for one in (twin, run.model)
    ]
    assert runs.column(run, "eval_loss") == pytest.approx(losses, abs=1e-4)


def problems(folder, **settings):
    return " ".join(checks.model_problems(config_of(**settings), hub.pin(str(folder))))


def test_what_cannot_be_read_is_refused_with_the_model_to_name_instead(tmp_path):
    release, _ = quantized.fp8("Qwen3", tmp_path)
    assert not problems(release)
    file, key = release / "model.safetensors", "model.layers.0.mlp.up_proj.weight"
    tensors = {name: one.clone() for name, one in load_file(file).items()}
    save_file(tensors | {f"{key}_scale_inv": torch.ones(5, 7)}, file)
    assert f"{key} has the shape [48, 32], which [5, 7] scales do not fit" in problems(release)
    del tensors[f"{key}_scale_inv"]
    save_file(tensors, file)
    assert "is F8_E4M3, but it has no scales" in problems(release)
    edit(release / "config.json", quantization_config=None)
    assert "config.json has no quantization_config" in problems(release)
    edit(release / "config.json", quantization_config={"quant_method": "gptq"})
    assert "(gptq)" in problems(release) and "see base_model" in problems(release)
    (release / "README.md").write_text("---\nbase_model:\n- Qwen/Qwen3-8B\n---\n")
    assert "name Qwen/Qwen3-8B" in problems(release)


def test_a_bitsandbytes_checkpoint_is_held_as_it_is_stored(tmp_path):
    release, twin = quantized.bitsandbytes("Llama 3", tmp_path)
    for asked in (None, "nf4", "int8"):
        assert quantization.held(config_of(quantize=asked), hub.pin(str(release))) == "nf4"
        assert quantization.held(config_of(quantize=asked), hub.pin(str(twin))) == asked
    assert not problems(release, engine={"type": "fsdp"})
    assert "Use engine.type: ddp or fsdp" in problems(release, engine={"type": "zero3"})
    assert "only be trained with an adapter" in problems(release, adapter={"type": "none"})
    edit(twin / "config.json", quantization_config={"load_in_8bit": True})
    assert "holds no int8 weights" in problems(twin)


def test_a_release_loads_as_the_class_of_another_task(tmp_path):
    models = [placed(one, task={"type": "embedding"}) for one in quantized.fp8("Qwen3", tmp_path)]
    assert not models[0].can_generate()
    torch.testing.assert_close(*(model.state_dict() for model in models), atol=0, rtol=0)
