"""A merged folder that cannot work is refused before any weights are written."""

import resource
import shutil

import peft
import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from launcher.config.merge import MergeConfig
from launcher.errors import InputError
from launcher.merging import configs, reference, writing
from launcher.merging.tensors import Spec, create_weights
from tests import tiny
from tests.merging import cases

GROWN = tiny.VOCABULARY + 1
VERA = {"r": 4, "target_modules": ["q_proj"]}


@pytest.fixture
def refused(tmp_path, monkeypatch):
    def check(adapter, cause, **options):
        before = set(tmp_path.glob("*/"))
        with monkeypatch.context() as patch, pytest.raises(InputError, match=cause):
            patch.setattr(reference, "ALWAYS_COMPARED", 0)
            patch.setattr(writing, "write", lambda *_: pytest.fail("weights were written"))
            cases.merge(adapter, tmp_path / "merged", **options)
        assert set(tmp_path.glob("*/")) == before

    return check


@pytest.fixture
def adapter(lora, tmp_path):
    return shutil.copytree(lora, tmp_path / "adapter")


@pytest.fixture
def base(bases, tmp_path):
    return shutil.copytree(bases("llama"), tmp_path / "base")


def save_tokenizer(folder, *added):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(list(added))
    tokenizer.save_pretrained(folder)


def test_a_token_without_a_row(adapter, refused):
    save_tokenizer(adapter, "<tool>")
    refused(adapter, r"260 tokens, but the model only 259 rows.*'<tool>'.*save_embedding_layers")


def test_a_token_whose_row_was_cut_off(base, refused, tmp_path):
    cases.make_adapter(base, tmp_path / "adapter", LoraConfig(), rows=tiny.VOCABULARY - 5)
    refused(tmp_path / "adapter", "259 tokens, but the model only 254 rows")


def test_only_the_bases_own_surplus_of_tokens_is_let_through(base, adapter, refused, tmp_path):
    save_tokenizer(base, "<image>")
    for tokens in (["<tool>"], ["<image>", "<tool>"]):
        save_tokenizer(adapter, *tokens)
        refused(adapter, "fail on '<tool>'", base=base)
    save_tokenizer(adapter, "<image>")
    assert not cases.merge(adapter, tmp_path / "merged", base=base).warnings
    assert len(AutoTokenizer.from_pretrained(tmp_path / "merged")) == GROWN


@pytest.mark.parametrize("whose", ["base", "adapter"])
def test_a_tokenizer_that_does_not_load(base, adapter, whose, refused, tmp_path):
    save_tokenizer(tmp_path / whose)
    cases.edit(tmp_path / whose / "tokenizer.json", model={"type": "unheard of"})
    refused(adapter, f"tokenizer of .*{whose} does not load.*save_pretrained", base=base)


def test_a_tokenizer_that_loads_without_its_vocabulary(adapter, refused):
    (adapter / "tokenizer_config.json").write_text('{"tokenizer_class": "Qwen2Tokenizer"}')
    refused(adapter, "lacks its vocabulary")


@pytest.mark.parametrize("tokens", [[], ["<tool>"]])
def test_a_trained_token_whose_row_in_the_head_was_not_saved(base, tokens, refused, tmp_path):
    config, adapter = LoraConfig(trainable_token_indices=[tiny.VOCABULARY]), tmp_path / "adapter"
    cases.make_adapter(base, adapter, config, rows=GROWN, save_embedding_layers=False)
    save_tokenizer(adapter, *tokens)
    refused(adapter, r"rows of lm_head\.weight for (token 259|'<tool>').*invent")


def test_unsaved_rows_are_refused_only_once_a_token_uses_them(bases, refused, tmp_path):
    config = LoraConfig(trainable_token_indices=[tiny.VOCABULARY, GROWN + 1])
    adapter = tmp_path / "adapter"
    options = {"rows": GROWN + 2, "save_embedding_layers": False}
    trained = cases.make_adapter(bases("tied"), adapter, config, **options)
    save_tokenizer(adapter, "<tool>", "<unsaved>")
    refused(adapter, r"rows of model\.embed_tokens\.weight for '<unsaved>'")

    save_tokenizer(adapter, "<tool>")
    assert not cases.merge(adapter, tmp_path / "merged").warnings
    ids = torch.arange(GROWN)[None]
    ours, theirs = (m(ids).logits[..., :GROWN] for m in (cases.load(tmp_path / "merged"), trained))
    assert (ours - theirs).abs().max() < 1e-4


def test_a_merge_of_the_whole_model_knows_the_rows_that_were_saved(base, tmp_path):
    adapter = tmp_path / "adapter"
    trained = cases.make_adapter(base, adapter, peft.VeraConfig(**VERA), rows=GROWN)
    save_tokenizer(adapter, "<tool>")
    assert not cases.merge(adapter, tmp_path / "merged").streamed
    ids = torch.arange(GROWN)[None]
    assert cases.difference(cases.load(tmp_path / "merged"), trained, ids) < 1e-4


@pytest.mark.parametrize("tuner", [LoraConfig, peft.VeraConfig])
def test_a_base_that_lacks_a_tensor(base, tuner, refused, tmp_path):
    cases.make_adapter(base, tmp_path / "adapter", tuner(**VERA))
    weights = load_file(base / "model.safetensors")
    del weights["model.layers.1.mlp.up_proj.weight"]
    save_file(weights, base / "model.safetensors")
    refused(tmp_path / "adapter", r"would lack model\.layers\.1\.mlp\.up_proj\.weight.*--base")


def test_a_config_that_names_a_file_which_the_merge_does_not_have(base, lora, refused):
    cases.edit(base / "config.json", transformers_weights="model.safetensors")
    refused(lora, r"would not load.*model\.safetensors", base=base, max_shard_size="40K")


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ({"intermediate_size": 64}, r"has the shape \[32, 56\], but config.json calls for"),
        ({"num_hidden_layers": 1}, r"has no place for model\.layers\.1"),
        ({"num_hidden_layers": 3}, r"would lack model\.layers\.2"),
        ({"hidden_act": "unheard of"}, "would not load.*unheard of"),
    ],
)
def test_a_config_that_does_not_match_the_weights(lora, wrong, cause, refused, monkeypatch):
    right = configs.model_config
    monkeypatch.setattr(configs, "model_config", lambda *given: right(*given) | wrong)
    refused(lora, cause)


def test_above_a_billion_parameters_the_folder_is_loaded_without_its_values(tmp_path, monkeypatch):
    sizes = {"hidden_size": 4096, "intermediate_size": 16384, "num_hidden_layers": 4}
    config = LlamaConfig(vocab_size=tiny.VOCABULARY, architectures=["LlamaForCausalLM"], **sizes)
    config.save_pretrained(base := tmp_path / "base")
    with torch.device("meta"):
        model = LlamaForCausalLM(config)
    assert model.num_parameters() > 10**9
    # The files have only headers and holes, and take no room.
    layout = {name: Spec(torch.bfloat16, tuple(p.shape)) for name, p in model.named_parameters()}
    create_weights(base, layout, MergeConfig())
    model = peft.get_peft_model(model, LoraConfig(r=1))
    state = {name: torch.ones(p.shape) for name, p in model.named_parameters() if p.requires_grad}
    model.save_pretrained(tmp_path / "adapter", state_dict=state, save_embedding_layers=False)

    def stop(*_):
        raise InterruptedError

    monkeypatch.setattr(writing, "write", stop)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with pytest.raises(InterruptedError):
        cases.merge(tmp_path / "adapter", tmp_path / "merged", base=base)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak < 200 * 1024
    right = configs.model_config
    monkeypatch.setattr(configs, "model_config", lambda *a: right(*a) | {"num_hidden_layers": 5})
    with pytest.raises(InputError, match=r"would lack model\.layers\.4"):
        cases.merge(tmp_path / "adapter", tmp_path / "merged", base=base)
