"""Other kinds of model, of adapter and of output than the plain ones."""

import json
import shutil
import struct
import textwrap
import zipfile
from functools import partial

import peft
import pytest
import torch
import transformers
from peft import LoraConfig
from safetensors.torch import load_file, save_file

from launcher.errors import InputError
from launcher.merging import stage
from tests import tiny
from tests.merging import cases
from tests.ranks import on_gpu


@pytest.mark.parametrize(
    ("base", "labels", "tuner"),
    [("bert_bare", 3, LoraConfig), ("tied", 1, LoraConfig), ("tied", 3, peft.VeraConfig)],
)
def test_a_classifier_gets_its_head_and_its_architecture(bases, base, labels, tuner, tmp_path):
    kind = transformers.AutoModelForSequenceClassification
    model = cases.load(bases(base), kind, num_labels=labels)
    config = tuner(r=4, task_type="SEQ_CLS")
    trained = cases.make_adapter(bases(base), tmp_path / "adapter", config, model=model)
    cases.merge(tmp_path / "adapter", tmp_path / "merged")
    merged = cases.load(tmp_path / "merged")
    assert type(merged) is type(model)
    assert cases.difference(merged, trained) < 1e-4
    assert load_file(tmp_path / "merged/model.safetensors").keys() == merged.state_dict().keys()


def test_a_classifier_that_ran_on_an_unsaved_pooler_is_refused(bases, tmp_path):
    model = cases.load(bases("bert"), transformers.AutoModelForSequenceClassification)
    config = LoraConfig(r=4, task_type="SEQ_CLS")
    cases.make_adapter(bases("bert"), tmp_path / "adapter", config, model=model)
    with pytest.raises(InputError, match=r"pooler.*modules_to_save"):
        cases.merge(tmp_path / "adapter", tmp_path / "merged")


def test_an_encoder_keeps_its_sentence_transformers_files(bases, tmp_path):
    adapter, output = tmp_path / "adapter", tmp_path / "merged"
    model = cases.load(bases("bert"), transformers.AutoModel)
    config = LoraConfig(r=4, task_type="FEATURE_EXTRACTION")
    trained = cases.make_adapter(bases("bert"), adapter, config, model=model)
    extras = ["modules.json", "1_Pooling/config.json", "preprocessor_config.json"]
    for name in [*extras, "optimizer.pt", "trainer_state.json", "checkpoint-5/x.json", ".env"]:
        (adapter / name).parent.mkdir(exist_ok=True)
        (adapter / name).write_text("{}")
    paths = {
        "Transformer": "",
        "Pooling": "1_Pooling",
        "Dense": "2_Dense",
        "Normalize": "3_Normalize",
    }
    (adapter / "modules.json").write_text(
        json.dumps([{"type": t, "path": p} for t, p in paths.items()])
    )
    with pytest.raises(InputError, match="2_Dense, which is missing"):
        cases.merge(adapter, output)
    extras.append("2_Dense/model.safetensors")
    (adapter / "2_Dense").mkdir()
    save_file({"linear.weight": torch.eye(32)}, adapter / extras[-1])
    report = cases.merge(adapter, output)
    assert cases.difference(cases.load(output, transformers.AutoModel), trained) < 1e-4
    assert set(report.files) == {*extras, *(path.name for path in bases("bert").iterdir())}


def test_an_encoder_decoder_with_a_trained_head_matches(tmp_path):
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 32, "num_layers": 1, "num_heads": 4}
    config = transformers.T5Config(vocab_size=tiny.VOCABULARY, decoder_start_token_id=0, **sizes)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path / "base")
    lora = LoraConfig(r=4, target_modules=["q", "lm_head"], task_type="SEQ_2_SEQ_LM")
    trained = cases.make_adapter(tmp_path / "base", tmp_path / "adapter", lora)
    cases.merge(tmp_path / "adapter", tmp_path / "merged")
    inputs = {"input_ids": cases.IDS, "decoder_input_ids": cases.IDS}
    assert (cases.load(tmp_path / "merged")(**inputs)[0] - trained(**inputs)[0]).abs().max() < 1e-4


@pytest.mark.parametrize("name", ["gpt_neox", "gemma2"])
def test_renamed_heads_and_scaled_embeddings_match(bases, name, tmp_path):
    embedding = "embed_in" if name == "gpt_neox" else "embed_tokens"
    config = LoraConfig(r=4, target_modules=[embedding, "lm_head"])
    trained = cases.make_adapter(bases(name), tmp_path / "adapter", config)
    assert cases.merge(tmp_path / "adapter", tmp_path / "merged").streamed
    assert cases.difference(cases.load(tmp_path / "merged"), trained) < 1e-4


def test_an_adapter_for_separate_experts_from_transformers_4_matches(bases, tmp_path):
    base, adapter = bases("qwen3_moe"), tmp_path / "adapter"
    targets = ["gate_proj", "up_proj", "down_proj"]
    config = LoraConfig(
        r=2, lora_alpha=4, target_modules=targets, base_model_name_or_path=str(base)
    )
    config.save_pretrained(adapter)
    weights, factors = load_file(base / "model.safetensors"), {}
    for key in [key for key in weights if ".experts." in key]:
        a, b = torch.randn(2, weights[key].shape[1]) / 10, torch.randn(len(weights[key]), 2) / 10
        module = "base_model.model." + key.removesuffix(".weight")
        factors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
        weights[key] += 2 * b @ a
    save_file(factors, adapter / "adapter_model.safetensors")
    cases.merge(adapter, tmp_path / "merged")
    torch.testing.assert_close(load_file(tmp_path / "merged/model.safetensors"), weights)


def test_weighted_adapters_equal_pefts_concatenation(bases, lora, tmp_path):
    other = LoraConfig(r=2, use_rslora=True, target_modules=["q_proj"], task_type="CAUSAL_LM")
    cases.make_adapter(bases("llama"), tmp_path / "other", other, seed=1)
    report = cases.merge([lora, tmp_path / "other"], tmp_path / "merged", weights=[0.7, -0.4])
    reference = cases.in_plain_peft(bases("llama"), lora)
    reference.load_adapter(tmp_path / "other", "other")
    reference.add_weighted_adapter(["default", "other"], [0.7, -0.4], "both", "cat")
    reference.set_adapter("both")
    assert cases.difference(cases.load(tmp_path / "merged"), reference) < 1e-4
    assert "logits" in report.checks


def test_new_tokens_of_several_adapters_are_averaged(bases, tmp_path):
    config = LoraConfig(r=2, trainable_token_indices=[tiny.VOCABULARY])
    options = {"rows": tiny.VOCABULARY + 1, "save_embedding_layers": False}
    folders = [tmp_path / "one", tmp_path / "two"]
    trained = [
        cases.make_adapter(bases("tied"), f, config, seed=n, **options)
        for n, f in enumerate(folders)
    ]
    report = cases.merge(folders, tmp_path / "merged", weights=[1.0, 3.0])
    one, two = (model.get_input_embeddings().weight[-1] for model in trained)
    merged = cases.load(tmp_path / "merged").get_input_embeddings().weight
    torch.testing.assert_close(merged[-1], (one + 3 * two) / 4)
    assert report.not_checked.keys() == {"logits", "weighted_sum"}


def test_combined_adapters_must_agree_on_new_tokens_and_template(bases, tmp_path):
    config = LoraConfig(r=2, target_modules=["q_proj"])

    def adapter(name, tokens, template=tiny.CHATML):
        rows = tiny.VOCABULARY + len(tokens)
        cases.make_adapter(bases("llama"), tmp_path / name, config, rows=rows)
        tokenizer = tiny.tokenizer(template)
        tokenizer.add_tokens(tokens)
        tokenizer.save_pretrained(tmp_path / name)
        return tmp_path / name

    tool = adapter("tool", ["<tool>"])
    with pytest.raises(InputError, match="Token 259 is '<think>'"):
        cases.merge([tool, adapter("think", ["<think>"])], tmp_path / "merged")
    other = adapter("other", [], "other")
    # Without a tokenizer of its own, an adapter was trained with the base's template.
    cases.make_adapter(bases("llama"), tmp_path / "bare", config)
    for pair in (
        [other, tool],
        [tool, other],
        [tmp_path / "bare", other],
        [other, tmp_path / "bare"],
    ):
        with pytest.raises(InputError, match=r"chat templates.*differ.*chat_template\.jinja"):
            stage.check(cases.job(pair, tmp_path / "merged"))
    shutil.copy(tool / "chat_template.jinja", other)
    assert not cases.merge([other, tool], tmp_path / "merged").warnings
    assert len(transformers.AutoTokenizer.from_pretrained(tmp_path / "merged")) == 260


@pytest.mark.parametrize(
    "config",
    [
        peft.VeraConfig(r=4, target_modules=["q_proj"]),
        LoraConfig(r=4, target_modules=["q_proj", "lm_head"], layer_replication=[(0, 2), (1, 2)]),
        pytest.param(
            peft.LNTuningConfig(target_modules=["input_layernorm"]), marks=pytest.mark.slow
        ),
        pytest.param(
            peft.AdaLoraConfig(target_modules=["q_proj"], total_step=9), marks=pytest.mark.slow
        ),
    ],
    ids=["vera", "replication", "norms", "adalora"],
)
def test_what_cannot_stream_goes_through_peft_whole_and_says_so(bases, config, tmp_path):
    trained = cases.make_adapter(bases("tied"), tmp_path / "adapter", config)
    report = cases.merge(tmp_path / "adapter", tmp_path / "merged")
    assert cases.difference(cases.load(tmp_path / "merged"), trained) < 1e-4
    assert not report.streamed
    assert report.checks == ["load", "read_back", "logits"]
    assert "whole model was loaded" in report.warnings[0]


def test_an_unknown_tuner_is_named_and_merges_once_imported(bases, lora, tmp_path, monkeypatch):
    adapter = shutil.copytree(lora, tmp_path / "adapter")
    config = json.loads((adapter / "adapter_config.json").read_text())
    (adapter / "adapter_config.json").write_text(json.dumps(config | {"peft_type": "MINE"}))
    with pytest.raises(InputError, match=r'"MINE".*--import'):
        cases.merge(adapter, tmp_path / "merged")
    source = """
        import dataclasses, peft
        from peft import mapping

        @dataclasses.dataclass
        class MineConfig(peft.LoraConfig):
            def __post_init__(self):
                super().__post_init__()
                self.peft_type = "MINE"

        mapping.PEFT_TYPE_TO_CONFIG_MAPPING["MINE"] = MineConfig
        mapping.PEFT_TYPE_TO_TUNER_MAPPING["MINE"] = peft.LoraModel
        mapping.PEFT_TYPE_TO_PREFIX_MAPPING["MINE"] = "lora_"
    """
    (tmp_path / "my_tuner.py").write_text(textwrap.dedent(source))
    monkeypatch.syspath_prepend(tmp_path)
    try:
        cases.merge(adapter, tmp_path / "merged", imports=("my_tuner",))
    finally:
        for kind in ("CONFIG", "TUNER", "PREFIX"):
            getattr(peft.mapping, f"PEFT_TYPE_TO_{kind}_MAPPING").pop("MINE", None)
    reference = cases.in_plain_peft(bases("llama"), lora)
    assert cases.difference(cases.load(tmp_path / "merged"), reference) < 1e-4


@pytest.mark.parametrize(("format", "name"), [("bin", "pytorch_model"), ("safetensors", "model")])
def test_shards_of_either_format_load_and_serve_as_a_base(bases, lora, format, name, tmp_path):
    shards = tmp_path / "shards"
    cases.merge(lora, shards, format=format, max_shard_size="40K")
    files = list(shards.glob(f"{name}-*-of-*.{format}"))
    assert len(files) > 2
    assert max(file.stat().st_size for file in files) < 48 * 1024
    assert cases.difference(cases.load(shards), cases.in_plain_peft(bases("llama"), lora)) < 1e-4
    cases.merge(lora, tmp_path / "undone", base=shards, weights=[-1.0], format="bin")
    undone = torch.load(tmp_path / "undone/pytorch_model.bin", weights_only=True)
    torch.testing.assert_close(undone, load_file(bases("llama") / "model.safetensors"))


def test_a_bin_file_is_a_valid_zip_archive(lora, tmp_path):
    cases.merge(lora, tmp_path / "shards", format="bin", max_shard_size="40K")
    files = list((tmp_path / "shards").glob("*.bin"))
    assert len(files) > 2
    for path in files:
        with zipfile.ZipFile(path) as archive:
            assert archive.testzip() is None
            # zipfile reads only the directory. Other programs read the descriptor after the data.
            for entry in archive.infolist():
                descriptor = struct.pack("<4sII", b"PK\x07\x08", entry.CRC, entry.file_size)
                assert descriptor in path.read_bytes()


def test_a_federated_round_finds_its_config_in_the_folder_above(bases, lora, tmp_path):
    (tmp_path / "out/0").mkdir(parents=True)
    shutil.copy(lora / "adapter_config.json", tmp_path / "out")
    state = {
        k: t.T.contiguous().T for k, t in load_file(lora / "adapter_model.safetensors").items()
    }
    torch.save(state, tmp_path / "out/0/adapter_model.bin")
    cases.merge(tmp_path / "out/0/adapter_model.bin", tmp_path / "merged")
    reference = cases.in_plain_peft(bases("llama"), lora)
    assert cases.difference(cases.load(tmp_path / "merged"), reference) < 1e-4


def test_a_bases_own_code_runs_only_if_allowed_and_comes_along(bases, lora, own_code, tmp_path):
    base, witness = own_code
    with pytest.raises(InputError, match="--trust-remote-code"):
        cases.merge(lora, tmp_path / "merged", base=base)
    assert not witness.exists()
    cases.merge(lora, tmp_path / "merged", base=base, trust_remote_code=True)
    kind = transformers.AutoModelForCausalLM
    merged = kind.from_pretrained(tmp_path / "merged", trust_remote_code=True)
    assert type(merged).__name__ == "Own"
    assert cases.difference(merged, cases.in_plain_peft(bases("llama"), lora)) < 1e-4


@pytest.mark.gpu
@pytest.mark.ranks
def test_merging_on_a_gpu_matches(bases, lora, tmp_path):
    on_gpu(partial(cases.merge, lora, tmp_path / "merged", device="cuda"))
    reference = cases.in_plain_peft(bases("llama"), lora)
    assert cases.difference(cases.load(tmp_path / "merged"), reference) < 1e-4
