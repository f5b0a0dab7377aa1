"""The merged model in plain transformers against base plus adapter in plain PEFT."""

import json

import peft
import pytest
import torch
from peft import LoraConfig
from safetensors import safe_open

from tests import tiny
from tests.merging import cases

DECODER = ("q_proj", "v_proj", "embed_tokens", "lm_head")
MODULES = {
    "llama": DECODER,
    "tied": DECODER,
    "gpt2": ("c_attn", "c_fc", "wte", "lm_head"),
    "bert": ("query", "value", "word_embeddings", "decoder"),
    "qwen3_moe": DECODER,
    "mixtral": DECODER,
}
GROWN = tiny.VOCABULARY + 5


def variants(one, other, embedding, head):
    """For each: the config, and what else `make_adapter` needs."""
    linear = [one, other]

    def lora(targets=linear, **settings):
        return LoraConfig(r=4, lora_alpha=8, target_modules=targets, **settings)

    new = list(range(tiny.VOCABULARY, GROWN))
    return {
        "lora": (lora("all-linear"), {}),
        "bin": (lora(), {"safe_serialization": False}),
        "rslora": (lora(use_rslora=True), {}),
        "dora": (lora(use_dora=True), {}),
        "patterns": (lora(rank_pattern={one: 2}, alpha_pattern={f"1.*{other}": 3}), {}),
        "bias_all": (lora(bias="all"), {}),
        "bias_lora_only": (lora(bias="lora_only"), {}),
        "lora_bias": (lora(lora_bias=True), {}),
        "embedding": (lora([one, embedding]), {}),
        "embedding_dora": (lora([one, embedding], use_dora=True), {}),
        "head": (lora([one, head]), {}),
        "embedding_and_head": (lora([embedding, head]), {}),
        "embedding_kept_tied": (lora([one, embedding], ensure_weight_tying=True), {}),
        "saved_embedding": (lora(modules_to_save=[embedding]), {}),
        "saved_apart": (lora(modules_to_save=[embedding, head]), {}),
        "saved_kept_tied": (lora(modules_to_save=[embedding], ensure_weight_tying=True), {}),
        "tokens": (lora(trainable_token_indices=[200, 3, 30]), {}),
        "tokens_alone": (
            peft.TrainableTokensConfig(target_modules=[embedding], token_indices=[9, 99]),
            {},
        ),
        "grown": (lora(), {"rows": GROWN}),
        "grown_tokens": (lora(trainable_token_indices=new[:2]), {"rows": GROWN}),
        "grown_tokens_only": (
            lora(trainable_token_indices=new),
            {"rows": GROWN, "save_embedding_layers": False},
        ),
        "grown_saved": (lora(modules_to_save=[embedding, head]), {"rows": GROWN}),
        "grown_lora": (lora([embedding, head]), {"rows": GROWN}),
        "shrunk": (lora(), {"rows": tiny.VOCABULARY - 5}),
        "oft": (peft.OFTConfig(oft_block_size=8, target_modules=linear), {}),
        "boft": (peft.BOFTConfig(boft_block_size=4, target_modules=linear), {}),
        "hra": (peft.HRAConfig(r=4, target_modules=linear), {}),
        "road": (peft.RoadConfig(group_size=8, target_modules=linear), {}),
        "ia3": (peft.IA3Config(target_modules=linear, feedforward_modules=[other]), {}),
        "loha": (peft.LoHaConfig(r=2, target_modules=linear), {}),
        "lokr": (peft.LoKrConfig(r=2, target_modules=linear), {}),
    }


TIED = {"tied", "gpt2", "bert"}
UNTYING = {
    "embedding",
    "embedding_dora",
    "head",
    "embedding_and_head",
    "saved_embedding",
    "saved_apart",
    "grown_saved",
    "grown_lora",
}
ONLY_ON = {
    # The others have no such biases.
    "bias_all": {"llama", "gpt2", "bert"},
    "bias_lora_only": {"llama", "gpt2", "bert"},
    "lora_bias": {"llama", "gpt2", "bert"},
    # PEFT keeps the tie only for an embedding that is called embed_tokens.
    "embedding_kept_tied": {"tied"},
    "saved_kept_tied": {"tied"},
    # Elsewhere the head has new values that the adapter would not hold.
    "grown_tokens_only": {"tied", "gpt2"},
    # PEFT has none of these for GPT-2's Conv1D.
    **{name: MODULES.keys() - {"gpt2"} for name in ("oft", "boft", "hra", "road", "loha", "lokr")},
}
QUICK = {
    "llama": "lora bin rslora patterns bias_all lora_bias grown_saved shrunk oft hra road",
    "tied": "head saved_apart saved_kept_tied embedding_kept_tied grown_tokens_only grown_lora",
    "gpt2": "lora dora",
    "bert": "embedding grown_tokens",
    "qwen3_moe": "lora",
    "mixtral": "lora",
}
MATRIX = [
    pytest.param(base, name, marks=() if name in QUICK[base].split() else pytest.mark.slow)
    for base in MODULES
    for name in variants(*DECODER)
    if base in ONLY_ON.get(name, MODULES)
]


def keys(folder):
    with safe_open(folder / "model.safetensors", "pt") as file:
        return set(file.keys())


@pytest.mark.parametrize(("base", "variant"), MATRIX)
def test_merged_model_matches_plain_peft(bases, base, variant, tmp_path, record_property):
    config, options = variants(*MODULES[base])[variant]
    adapter, output = tmp_path / "adapter", tmp_path / "merged"
    trained = cases.make_adapter(bases(base), adapter, config, **options)
    if variant == "shrunk":
        cases.save_smaller_tokenizer(adapter, options["rows"])

    report = cases.merge(adapter, output)

    merged, info = type(trained.get_base_model()).from_pretrained(output, output_loading_info=True)
    assert not any(info.values())
    ids = torch.arange(options.get("rows", tiny.VOCABULARY))[None]
    reloaded = cases.in_plain_peft(bases(base), adapter, options.get("rows"))
    difference = max(cases.difference(merged, model, ids) for model in (trained, reloaded))
    record_property("difference", difference)
    assert difference < 1e-4
    if "rows" not in options:
        assert cases.difference(merged, cases.load(bases(base))) > 1e-2
    assert report.streamed
    assert report.checks == ["load", "probe", "read_back", "logits"]
    assert not report.warnings
    assert keys(output) >= keys(bases(base))
    stays_tied = base in TIED and variant not in UNTYING
    assert json.loads((output / "config.json").read_text())["tie_word_embeddings"] == stays_tied
    assert (
        merged.get_input_embeddings().weight is merged.get_output_embeddings().weight
    ) == stays_tied
